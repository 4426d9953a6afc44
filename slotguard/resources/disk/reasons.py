"""The hold reasons for disk space and for the number of files."""

import math

from slotguard.model.status import FileUsage
from slotguard.model.units import format_bytes


def format_disk_reason(limit: float, used: int, file_count: int, largest: list[FileUsage]) -> str:
    sentences = [
        f"Job went over its disk limit of {format_bytes(limit, math.floor)}.",
        f"Last measured usage: {format_bytes(used, math.ceil)} in {file_count} files.",
        *(
            f"Largest file: {file.path or 'deleted but still open'} ({format_bytes(file.bytes)})."
            for file in largest
        ),
    ]
    return " ".join(sentences)


def format_input_note(input_bytes: float) -> str:
    size = f" Its input is about {format_bytes(input_bytes)}." if input_bytes else ""
    return f"The job had not started: its input files count as disk usage.{size}"


def format_file_reason(limit: float, file_count: int) -> str:
    return (
        f"Job went over its limit of {limit:.0f} files and directories. It had {file_count}."
        " The site sets this limit: pack small files into an archive, or delete them as you go."
    )
