"""Enforces the resource limits of HTCondor slots."""

__version__ = "0.1.0"


class SlotguardError(Exception):
    """An error that the administrator can correct. Its message states the cause in one line."""


class TemporaryError(SlotguardError):
    """An error that may not recur when the operation is retried."""
