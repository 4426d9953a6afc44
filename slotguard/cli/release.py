import click

from slotguard.daemon.shutdown import release_jobs
from slotguard.linux import cgroup


@click.command("release", epilog="Example: slotguard release")
@click.option(
    "--for-good",
    "remove_all_limits",
    is_flag=True,
    help="Also remove all limits on slotguard's own cgroups.",
)
def run_release(remove_all_limits: bool) -> None:
    """Thaw and unthrottle jobs, and reset memory.high. Run by systemd."""
    release_jobs(cgroup.ROOT, remove_all_limits)
