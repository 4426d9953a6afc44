# Runs after the files are installed, on install and on upgrade.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    journalctl --update-catalog || true
    # Make the startd load the drop-in. Running jobs are not affected.
    if systemctl -q is-active condor; then systemctl reload condor; fi
    systemctl try-restart slotguard
fi
