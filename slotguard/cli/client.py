"""Client for the daemon's Unix sockets."""

import json
import os
import socket
from typing import Any

from slotguard import SlotguardError
from slotguard.model.status import NodeStatus
from slotguard.paths import PUBLIC_SOCKET, ROOT_SOCKET

RESPONSE_TIMEOUT_SECONDS = 35


def send_request(*request: str) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(RESPONSE_TIMEOUT_SECONDS)
        try:
            connection.connect(str(PUBLIC_SOCKET if os.geteuid() else ROOT_SOCKET))
            connection.sendall(os.fsencode(" ".join(request)) + b"\n")
            response: dict[str, Any] = json.load(connection.makefile("rb"))
        except (FileNotFoundError, ConnectionRefusedError):
            raise SlotguardError("the daemon is not running: systemctl start slotguard") from None
        except (OSError, ValueError):
            raise SlotguardError(
                "no valid response from the daemon: see journalctl -u slotguard"
            ) from None
    if "error" in response:
        raise SlotguardError(response["error"])
    return response


def fetch_node_status() -> NodeStatus:
    return NodeStatus.from_json(send_request("status"))
