"""The checks of `slotguard doctor`, besides those in `health`. Each yields its `Finding`s."""
