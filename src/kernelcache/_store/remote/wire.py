"""Messages between a job and its helper: a JSON object, then raw bytes or an open file."""

from __future__ import annotations

import array
import json
import socket
import struct
from typing import Any

from kernelcache._model import blob
from kernelcache._model.blob import Data

Message = dict[str, Any]

_SIZES = struct.Struct(">II")


def send(connection: socket.socket, message: Message, data: Data = b"") -> None:
    """A blob must have a `file`."""
    text, raw = json.dumps(message).encode(), data if isinstance(data, bytes) else b""
    whole, sent = _SIZES.pack(len(text), len(raw)) + text + raw, 0
    # Some programs let SIGPIPE end them, hence MSG_NOSIGNAL.
    if not isinstance(data, bytes):
        assert data.file is not None
        handed = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [data.file.descriptor]))
        sent = connection.sendmsg([whole[:1]], [handed], socket.MSG_NOSIGNAL)
    connection.sendall(whole[sent:], socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, Data]:
    start, handed, _, _ = connection.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    files = [blob.OpenFile(array.array("i", data)[0]) for _, _, data in handed]
    text_size, data_size = _SIZES.unpack(start + _exactly(connection, _SIZES.size - len(start)))
    message = json.loads(_exactly(connection, text_size))
    return message, blob.of_file(files[0]) if files else _exactly(connection, data_size)


def _exactly(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(connection.recv(min(size, 1 << 20)))
        if not pieces[-1]:
            raise ConnectionError("the other process has ended")
        size -= len(pieces[-1])
    return b"".join(pieces)
