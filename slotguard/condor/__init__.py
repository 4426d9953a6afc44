"""The interface to HTCondor: its configuration, sandboxes, ads, daemons and holds."""
