# Runs before the files are removed. Running jobs continue.
# Those in slotguard's cgroups lose their limits.
if [ -d /run/systemd/system ]; then
    systemctl -q disable --now slotguard || true
    systemctl stop slotguard-jobs || true
fi
