"""Answer the wrapper and the commands: one line in, one line of JSON out.

No request changes a limit. Root has a socket of its own, so that a flood on the public one does not
delay the admin.
"""

import asyncio
import json
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_REQUEST_BYTES = 256
TRANSFER_TIMEOUT_SECONDS, HANDLER_TIMEOUT_SECONDS = 5.0, 30.0
# Every slot of a large node may start a job of one user at the same moment.
MAX_CONNECTIONS_PER_USER = 1024
# At 200 connections a second, a flood costs the daemon a few percent of a core.
ACCEPT_INTERVAL_SECONDS = 0.005


class Peer(NamedTuple):
    pid: int
    uid: int


type RequestHandler = Callable[[Peer, list[str]], Awaitable[object]]


class Server:
    def __init__(
        self, path: Path, mode: int, handler: RequestHandler, on_error: Callable[[Exception], None]
    ) -> None:
        self._handler, self._on_error = handler, on_error
        self._connection_counts: Counter[int] = Counter()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        path.unlink(missing_ok=True)
        self._listener.bind(str(path))
        path.chmod(mode)
        self._listener.listen(MAX_CONNECTIONS_PER_USER)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with self._listener:
            async with asyncio.TaskGroup() as connections:
                while True:
                    with suppress(OSError):
                        connection, _ = await loop.sock_accept(self._listener)
                        connections.create_task(self._handle_connection(connection))
                    await asyncio.sleep(ACCEPT_INTERVAL_SECONDS)

    async def _handle_connection(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer = Peer(*struct.unpack("iI4x", credentials))
        self._connection_counts[peer.uid] += 1
        with connection, suppress(OSError):
            if self._connection_counts[peer.uid] <= MAX_CONNECTIONS_PER_USER:
                async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
                    request = await loop.sock_recv(connection, MAX_REQUEST_BYTES)
                async with asyncio.timeout(HANDLER_TIMEOUT_SECONDS):
                    response = await self._build_response(peer, request)
                async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
                    await loop.sock_sendall(connection, response.encode() + b"\n")
        self._connection_counts -= Counter([peer.uid])

    async def _build_response(self, peer: Peer, request: bytes) -> str:
        try:
            return json.dumps(await self._handler(peer, request.decode(errors="replace").split()))
        except Exception as error:
            self._on_error(error)
            return json.dumps({"error": "the request failed: see journalctl -u slotguard"})
