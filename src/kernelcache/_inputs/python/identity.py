"""Tells whether a result may depend on an argument being the very object that it equals.

A key has an argument's value, so `config is DEFAULT` could be true now and false on a hit. Python
promises nothing about the identity of equal strings, numbers and tuples, so those are left out.
"""

from __future__ import annotations

import builtins
import contextlib
import inspect
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from kernelcache._inputs.python import bytecode
from kernelcache._inputs.python.bytecode import uses
from kernelcache._inputs.python.bytecode.uses import CONSTANT, GLOBAL, Operand
from kernelcache._inputs.python.scan import Scan
from kernelcache._model import MISSING
from kernelcache._model.encoding import encode
from kernelcache._model.errors import Unencodable


class Twins:
    """The objects that equal an argument, and that the code may compare it with by `is`."""

    def __init__(self, scan: Scan, instances: Sequence[Any]) -> None:
        kinds, texts = set(map(type, instances)), list(map(_text, instances))
        self._held = [one for one in scan.objects() if type(one) in kinds and _text(one) in texts]
        # The key tells which mutable arguments are one object, but not which frozen ones.
        pairs = zip(instances, texts, strict=True)
        frozen = [one for one, text in pairs if isinstance(one, Hashable) and texts.count(text) > 1]
        self.found, self._places = _compared(scan, self._held + frozen), self._among(instances)

    def _among(self, instances: Sequence[Any]) -> list[int]:
        ids = list(map(id, (*self._held, *instances)))
        return [ids.index(id(one)) for one in instances]

    def are_as_before(self, instances: Sequence[Any]) -> bool:
        """Whether `is` gives the same answers for these equal arguments."""
        return self._among(instances) == self._places


def _compared(scan: Scan, objects: list[Any]) -> list[Any]:
    found = []
    for operands in _operands(scan) if objects else ():
        if all(one is MISSING for one in operands):
            return objects
        found += [one for one in objects if any(one is operand for operand in operands)]
    return found


def _text(value: object) -> str:
    with contextlib.suppress(Unencodable):
        return repr(encode(value))
    return ""


def _operands(scan: Scan) -> Iterator[list[Any]]:
    """Those of each `is`. MISSING stands for one that only the call can tell."""
    codes = [(one.parsed, one.namespace) for one in scan.definitions]
    for parsed, namespace in (*codes, *((one, {}) for one in scan.unimported_code.values())):
        if (parsed.code.co_name, parsed.code.co_filename) == ("__eq__", "<string>"):
            continue  # a dataclass's, whose answer is the same for equal objects
        if ("id",) in parsed.globals or not parsed.names.isdisjoint(("is_", "is_not")):
            yield [MISSING]
        for inner in bytecode.nested(parsed.code):
            for operands in uses.compared_by_identity(inner):
                yield [_value(operand, namespace) for operand in operands]


def _value(operand: Operand, namespace: dict[str, Any]) -> Any:
    scope, chain, value = operand
    if chain[-1:] == ("__class__",):
        return type
    if scope != GLOBAL:
        return value if scope == CONSTANT else MISSING
    value = namespace.get(chain[0], getattr(builtins, chain[0], MISSING))
    for word in chain[1:]:
        value = inspect.getattr_static(value, word, MISSING)
        value = MISSING if hasattr(type(value), "__get__") else value
    return value
