import pytest
from hypothesis import settings

from tests.node.image import OLD_KERNEL_RELEASE, RELEASES

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--release", action="append", help="trixie or forky; default: both")
    parser.addoption("--soak", action="store_true", help="run the tests that `make test` omits")
    parser.addoption(
        "--old-kernel",
        action="store_const",
        const=OLD_KERNEL_RELEASE,
        help="boot Linux 5.10 instead",
    )
    parser.addoption(
        "--unguarded", action="store_true", help="do not start slotguard, to verify that tests fail"
    )


def get_release(item):
    return item.callspec.params.get("booted_pool", "") if hasattr(item, "callspec") else ""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Select the quick tests, or with `--soak` all others.

    Under emulation the full suite takes too long for CI.
    """

    def marker_matches_release(item, marker):
        mark = item.get_closest_marker(marker)
        return not mark or get_release(item) in mark.args

    def is_selected(item):
        is_quick = marker_matches_release(item, "quick_on") and not item.get_closest_marker("soak")
        is_release_selected = get_release(item) in ("", *(config.getoption("release") or RELEASES))
        return (
            is_release_selected
            and marker_matches_release(item, "on")
            and is_quick != config.getoption("soak")
        )

    items[:] = sorted(
        filter(is_selected, items),
        key=lambda item: (get_release(item), item.path, item.location[1]),
    )
