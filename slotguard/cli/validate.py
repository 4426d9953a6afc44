import os

import click

from slotguard.condor.config import Config
from slotguard.policy.settings import parse_settings
from slotguard.resources import SPECS


@click.command("validate", epilog="Example: slotguard validate 50-slotguard.conf.new")
@click.argument("file", type=click.Path(exists=True, dir_okay=False), required=False)
def run_validate(file: str | None) -> None:
    """Exit 1, and name the setting, if one in HTCondor's configuration is invalid.

    With FILE, read that file alone, without the macros that other files define.
    """
    if file:
        os.environ["CONDOR_CONFIG"] = os.path.abspath(file)
    parse_settings(Config.read().definitions, SPECS)
