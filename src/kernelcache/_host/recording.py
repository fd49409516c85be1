"""The recording format: one JSON object on each line, so that recordings merge by `cat`.

    {"version": 1, "kind": "jit_cache", "op": "...", "target": "sm_90a", "cost_ms": 180,
     "request": {...}, "device": {"name": "NVIDIA H200", "multiprocessor_count": 132, ...}}

`request` belongs to the kind. A call that cannot be replayed has a "problem" in its place.
A request with "fails" is for a candidate of a tuning, whose failure is to be stored.

`kind` is "jit_cache", "triton", "tilelang", "cute_hardware_probe" or "other". `cost_ms` has one
significant digit. In a request, "function" is "module:name", and "folder" is where to import it
from, relative to the job's folder. A value whose type JSON would lose is a list that starts with
that type. `device` is optional. It needs the GPU's name and compute capability, and may have more
integers named after CUDA's device attributes, and a list of those that are "approximate".

Duplicates, blank lines, CRLF and byte order marks are allowed.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from kernelcache._host.profiles import Profile
from kernelcache._model.key import to_json

VERSION = 1
FAILS = "fails"
# A TileLang function takes some hundred kilobytes.
MAX_LINE = 64 << 20

_MAX_TARGET = 100


class Recorded(NamedTuple):
    kind: str
    op: str
    target: str | None
    cost_ms: float
    request: dict[str, Any]
    problem: str = ""
    number: int = 0  # of its line, once it is read from a file
    device: Profile | None = None

    def identity(self) -> str:
        problem, model = self.problem and [self.op, self.problem], self.device and self.device.name
        return to_json([self.kind, self.target, self.request, problem, model])

    def line(self) -> bytes:
        fields = {"version": VERSION, **self._asdict()}
        del fields["request" if self.problem else "problem"], fields["number"], fields["device"]
        fields |= {"device": self.device.as_dict()} if self.device else {}
        return f"{json.dumps(fields, separators=(',', ':'))}\n".encode()


def parse_line(line: bytes) -> Recorded:
    """Raises ValueError, with the cause."""
    if len(line) > MAX_LINE:
        raise ValueError(f"it is longer than {MAX_LINE >> 20} MiB")
    try:
        fields = json.loads(line.decode("utf-8-sig"))  # after `cat`, any line may have a mark
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON in UTF-8") from None
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError('it is not an object with a "version"')
    if fields["version"] != VERSION:
        raise ValueError(
            f"it has version {fields['version']!r:.20}, and this release reads {VERSION}"
        )
    fields = {"target": None, "cost_ms": 0, "problem": "", **fields}
    if fields["problem"]:
        fields["request"] = {}
    expected: dict[str, Any] = {
        "kind": str,
        "op": str,
        "target": (str, type(None)),
        "cost_ms": (int, float),
        "request": dict,
        "problem": str,
    }
    for name, kind in expected.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f'its "{name}" is missing or of the wrong type')
    target = fields["target"] or ""
    if len(target) > _MAX_TARGET or not target.isprintable():  # it goes into a worker's variables
        raise ValueError('its "target" is no GPU architecture')
    try:
        device = Profile.from_dict(fields["device"]) if "device" in fields else None
    except ValueError:
        raise ValueError('its "device" is not the name and properties of a GPU') from None
    return Recorded(**{name: fields[name] for name in expected}, device=device)


def parse(data: bytes) -> tuple[list[Recorded], dict[int, str]]:
    """The distinct requests, and what is wrong with each bad line, by its number."""
    found: dict[str, Recorded] = {}
    bad = {}
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip():
            try:
                recorded = parse_line(line)._replace(number=number)
                found.setdefault(recorded.identity(), recorded)
            except (ValueError, RecursionError) as error:
                bad[number] = str(error)
    return list(found.values()), bad
