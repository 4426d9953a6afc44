"""Send state to systemd, as sd_notify(3) does."""

import os
import re
import socket
from contextlib import suppress


def notify_systemd(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            message = "\n".join(assignments).encode()
            connection.sendto(message, socket.MSG_DONTWAIT, re.sub("^@", "\0", address))
