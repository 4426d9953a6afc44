"""Table and JSON output.

rich is not used: rendering 256 rows with it exceeds the latency budget of `status`.
"""

import json
import os
import re
from collections.abc import Sequence
from textwrap import wrap

import click

from slotguard.resources import SPECS

MAX_LINE_CHARS = 100
json_option = click.option("--json", "as_json", is_flag=True, help="JSON, in bytes and seconds.")


def style_text(text: str, color: str | None = None, bold: bool | None = None) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, fg=color, bold=bold)


def escape_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def wrap_paragraph(text: str, indent: str = "  ") -> str:
    lines = wrap(
        escape_control_characters(text), MAX_LINE_CHARS - len(indent), break_on_hyphens=False
    )
    return "\n".join(indent + line for line in lines)


def truncate_text(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "~"


def print_json(data: object) -> None:
    click.echo(json.dumps(data))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lengths = [[len(click.unstyle(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(column) for column in zip(*lengths, strict=True)]
    gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= MAX_LINE_CHARS else 1
    lines = [
        "".join(
            cell + " " * (width - length + gap)
            for cell, length, width in zip(row, row_lengths, widths, strict=True)
        ).rstrip()
        for row, row_lengths in zip((header, *rows), lengths, strict=True)
    ]
    click.echo("\n".join([style_text(lines[0], bold=True), *lines[1:]]))


def format_value(key: str, value: float | None) -> str:
    return "-" if value is None else SPECS[key].format_amount(value)


def format_compact(key: str, value: float | None) -> str:
    """Format `value` of resource `key` like `ls -h`: `1.5G`, `12M`, `3h`."""
    number, _, unit = format_value(key, value).partition(" ")
    if unit.startswith(("B", "KiB", "MiB", "GiB")) and float(number) >= 999.5:
        return "1" + "KMGT"["BKMG".index(unit[0])]
    if unit and float(number) >= 10:
        number = str(round(float(number)))
    return number + unit[:1].replace("B", "")


def format_usage_and_limit(key: str, usage: float | None, limit: float | None) -> str:
    if limit is None:
        return format_compact(key, usage)
    usage_ratio = (usage or 0) / (limit or 1)
    text = f"{format_compact(key, usage)}/{format_compact(key, limit)}"
    return text if usage_ratio < 0.9 else style_text(text, "red" if usage_ratio > 1 else "yellow")


def build_natural_sort_key(name: str) -> list[str]:
    """Return a key for `name` that sorts `slot1_2` before `slot1_10`."""
    return [part.zfill(10) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
