"""A recording: its parser, the plan made from it, and the decoding of its arguments.

Decoding imports what the data names. Here it can import only the harmless modules below.
"""

import collections
import dataclasses
import enum
import functools
import json
import os
import pathlib
import types

import numpy
from commands import FIXTURES

from kernelcache._host import recording
from kernelcache._jobs import replay
from kernelcache._model import decoding
from kernelcache._model.encoding import Encoder
from kernelcache._model.errors import Unencodable

Tile = dataclasses.make_dataclass("Tile", ["m", "n"], frozen=True)
Pair = collections.namedtuple("Pair", "a b")
Mode = enum.Flag("Mode", "READ WRITE")
Size = type("Size", (int,), {})


def function():
    raise SystemExit("decoding called a function")


_OWN = {"Tile": Tile, "Pair": Pair, "Mode": Mode, "Size": Size, "function": function}
_MODULES = {
    "sample": types.SimpleNamespace(**_OWN),
    "pathlib": types.SimpleNamespace(PurePosixPath=pathlib.PurePosixPath),
    "numpy": types.SimpleNamespace(dtype=numpy.dtype, frombuffer=numpy.frombuffer),
}
for _thing in _OWN.values():
    _thing.__module__ = "sample"
decoding.importlib = types.SimpleNamespace(import_module=_MODULES.__getitem__)

_ARGUMENTS = [
    (1 << 70, -0.0, float("nan"), 1j, b"\0", ..., range(3), slice(1, None)),
    ([1], {2}, frozenset("a"), {"k": None}, collections.OrderedDict(a=True)),
    (Tile(1, (2, 3)), Pair(1, "b"), Mode.READ, Mode.READ | Mode.WRITE, Size(3), Tile),
    (functools.partial(function, range(1 << 32), a=2), "text".upper),
    (pathlib.PurePosixPath("a/b"), numpy.dtype("f2"), numpy.float32(1)),
]


def seeds():
    yield (FIXTURES / "recording-v1.jsonl").read_bytes()
    for arguments in _ARGUMENTS:
        request = {"function": "sample:function", "args": Encoder().encode(arguments)}
        assert len(decoding.decode(request["args"])) == len(arguments)
        yield recording.Recorded("jit_cache", "op", "sm_90a", 1, request).line()


def check(data):
    found, bad = recording.parse(data)
    assert all(why.isprintable() for why in bad.values())
    for recorded in found:
        assert recording.parse_line(recorded.line()).identity() == recorded.identity()
    tasks, _ = replay.plan(found, [])
    for task in sorted(tasks, key=lambda task: (task.target or "", -task.cost_ms)):
        os.environ["FUZZED_TARGET"] = task.target or ""  # as its worker will get it
        json.dumps([task, "compile"])
        for encoded in task.request.values():
            try:
                decoding.decode(encoded)
            except Unencodable as error:
                assert not isinstance(error.__cause__, MemoryError)
