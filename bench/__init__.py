"""`make bench`: compare slotguard with HTCondor in a guest, and time disk monitoring natively."""
