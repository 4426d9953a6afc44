"""Measure the disk usage of sandboxes and schedule their scans. Independent of HTCondor."""
