"""Byte units, and display formatting of quantities and untrusted names."""

import os
from collections.abc import Callable
from urllib.parse import quote

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

MAX_NAME_CHARS = 120


def format_bytes(byte_count: float, rounding: Callable[[float], int] = round) -> str:
    """`format_bytes(3 * MIB / 2)` is `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if byte_count < 1023.95 or unit == "TiB":
            break
        byte_count /= 1024
    return f"{rounding(byte_count * 10) / 10}".removesuffix(".0") + f" {unit}"


def format_duration(seconds: float) -> str:
    """`format_duration(5400)` is `1.5 h`."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * unit_seconds:
            return f"{seconds / unit_seconds:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.1f}".removesuffix(".0") + " s"


def escape_name(name: str) -> str:
    """Percent-encode the untrusted `name` so that no ClassAd, macro or terminal interprets it.

    Only the last `MAX_NAME_CHARS` characters of a longer result are kept, after `...`.
    """
    text = quote(os.fsencode(name), safe="/@+=,:")
    return text if len(text) <= MAX_NAME_CHARS else "..." + text[-MAX_NAME_CHARS:]
