import os

import click

from slotguard import SlotguardError, TemporaryError


class StartupError(click.ClickException):
    exit_code = os.EX_CONFIG  # Matches RestartPreventExitStatus in slotguard.service.


class TemporaryStartupError(click.ClickException):
    exit_code = os.EX_TEMPFAIL  # systemd restarts the daemon.


@click.command("daemon", epilog="Example: systemctl enable --now slotguard")
def run_daemon() -> None:
    """Enforce limits on this node's jobs. Run by systemd.

    In the foreground it logs to standard error. SIGHUP reloads the settings.
    """
    from slotguard.daemon import main

    try:
        main.run_daemon()
    except TemporaryError as error:
        raise TemporaryStartupError(str(error)) from None
    except SlotguardError as error:
        raise StartupError(str(error)) from None
