"""Messages between a job and its helper: a JSON object, then raw bytes."""

from __future__ import annotations

import json
import socket
import struct
from typing import Any

Message = dict[str, Any]

_SIZES = struct.Struct(">II")


def send(connection: socket.socket, message: Message, data: bytes = b"") -> None:
    text = json.dumps(message).encode()
    # Some programs let SIGPIPE end them.
    connection.sendall(_SIZES.pack(len(text), len(data)) + text + data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, bytes]:
    text_size, data_size = _SIZES.unpack(_exactly(connection, _SIZES.size))
    return json.loads(_exactly(connection, text_size)), _exactly(connection, data_size)


def _exactly(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(connection.recv(min(size, 1 << 20)))
        if not pieces[-1]:
            raise ConnectionError("the other process has ended")
        size -= len(pieces[-1])
    return b"".join(pieces)
