# Runs after the files are removed.
rm -rf /run/slotguard /var/lib/slotguard
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    if systemctl -q is-active condor; then systemctl reload condor; fi
fi
