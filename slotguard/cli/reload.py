import click

from slotguard.cli.client import send_request


@click.command("reload", epilog="Example: slotguard reload")
def run_reload() -> None:
    """Make the daemon read its settings now. Exits 1, and names the setting, if one is invalid."""
    send_request("reload")
