# A name in the node's repositories, or the path of a .deb or .rpm file on the node.
slotguard_package: slotguard

# If true, SLOTGUARD_ACTION is "log", whatever slotguard_settings has: no job is limited or held.
slotguard_dry_run: true

# Lines of 50-slotguard.conf, such as {SLOTGUARD_DISK_LIMIT_KB: 1.2 * RequestDisk}
slotguard_settings: {}
