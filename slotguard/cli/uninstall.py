from pathlib import Path

import click

from slotguard import installation


@click.command("uninstall", epilog="Example: slotguard uninstall")
def run_uninstall() -> None:
    """Undo `slotguard install`. Running jobs continue, and the settings file is kept."""
    installation.run_script("deactivate")
    installation.remove_files(Path("/usr/local"))
    installation.run_script("forget")
