import sys
from pathlib import Path

import click

from slotguard import installation


@click.command("install", epilog="Example: /opt/slotguard/bin/slotguard install")
def run_install() -> None:
    """Install the service files, after installing the package with pip."""
    program, python = Path(sys.argv[0]).resolve(), Path(sys.executable).resolve()
    installation.install_files(Path("/"), Path("/usr/local"), program, python)
    installation.run_script("activate")
    click.echo("Installed. Start it with: systemctl enable --now slotguard")
