"""The `slotguard` command. Subcommand NAME is the function `run_NAME` in the module NAME."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click

from slotguard import SlotguardError, __version__

# The deb and the RPM omit `install` and `uninstall`.
COMMAND_NAMES = [
    name
    for name in (
        *("status", "explain", "doctor", "history", "report"),
        *("validate", "reload", "daemon", "release", "install", "uninstall"),
    )
    if find_spec(f"{__name__}.{name}")
]


class LazyCommandGroup(click.Group):
    """Imports only the invoked subcommand, to reduce startup time and the daemon's memory use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), f"run_{cmd_name}")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (SlotguardError, PermissionError) as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if error.name not in ("classad2", "htcondor2"):
                raise
            raise click.ClickException("HTCondor's Python bindings are not installed") from None


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="slotguard")
def main() -> None:
    """Enforce the resource limits of HTCondor slots."""
