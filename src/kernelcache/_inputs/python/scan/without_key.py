"""More reads for a call that gets no key, since its result in memory must still follow edits.

They cover what code finds by a module's name, as with `import_module` or a pickle, and the tensors
and other objects that a key cannot hold.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from types import ModuleType
from typing import Any

from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.bytecode import uses
from kernelcache._inputs.python.guards import ITEM
from kernelcache._inputs.python.scan import Scan, chains, walk
from kernelcache._inputs.python.scan.definitions import UNFOLLOWABLE
from kernelcache._model.encoding import module_name

_COMPUTE_NAMES = {
    "getattr",
    "hasattr",
    "vars",
    "__dict__",
    "attrgetter",
    "getmembers",
    "eval",
    "exec",
}
_OF_FRAMES = {"f_globals", "f_locals", "getmodule"}
_OF_LAYOUT = {"shape", "size", "stride", "strides", "dtype", "device", "ndim", "dim", "numel"}


def goes_by_name(scan: Scan) -> bool:
    return not scan.names.isdisjoint((*UNFOLLOWABLE, "modules"))


def add_modules(scan: Scan) -> None:
    """In each of the project's modules, the names that the code or its data spell out."""
    size = -1
    while size != (size := len(scan.names) + len(scan.strings)):
        own = [one.parsed for one in scan.definitions if internals.is_projects(one.namespace)]
        names = {name for parsed in own for name in parsed.names}
        strings = {text for parsed in own for text in parsed.strings}
        for text in filter(str.isidentifier, strings):  # it may be imported later
            scan.guards.item(sys.modules, text)
        for name, module in sys.modules.copy().items():
            if not (issubclass(type(module), ModuleType) and internals.belongs_to_project(module)):
                continue
            namespace = vars(module)
            # A script's variables change all the time, and have common names.
            is_script = namespace.get("__name__") == "__main__"
            if is_script and not (names & _OF_FRAMES or {name, module_name(name)} & scan.strings):
                continue
            scan.guards.item(sys.modules, name)
            if names & _COMPUTE_NAMES and not is_script:
                chains.from_all(scan, namespace)
            words = strings if is_script else scan.names | scan.strings
            for word in (words & namespace.keys()) | names:
                chains.from_globals(scan, namespace, (word,))
        walk.finish(scan)


def add_undescribed(scan: Scan) -> None:
    """As much of each such object as Python shows."""
    for count, value in enumerate(scan.undescribed, 1):  # grows on the way
        with contextlib.suppress(Exception):  # a user's subclass may refuse any question
            if scan.first_time(id(value), "undescribed"):
                scan.guards.note_parts(value, parts := _parts(scan, value))
                scan.bind("a part of an object", parts)
        if count == len(scan.undescribed):  # it is too slow to finish after each of thousands
            _read_queue(scan)


def _read_queue(scan: Scan) -> None:
    """One object that raises must not hide those after it."""
    while True:
        with contextlib.suppress(Exception):
            walk.finish(scan)
        if not scan.queue:
            return


def _parts(scan: Scan, value: Any) -> tuple[object, ...]:
    kind = type(value)
    if kind in weakref.ProxyTypes:
        scan.is_weak = True
        return ()
    bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    is_array = not bases.isdisjoint(("torch.Tensor", "numpy.ndarray"))
    if internals.is_lazy(value) or (not is_array and internals.is_foreign_native(kind)):
        return ()
    parts: list[object] = gc.get_referents(value)
    if is_array:
        parts = [one for one in parts if isinstance(one, dict | list | set)]
        if _is_only_measured(scan, value):
            scan.guards.ask(internals.layout_of, value)
            return ()
        scan.guards.ask(internals.edits_of, value)
        parts += [value.tolist()] if getattr(value.dtype, "hasobject", False) else ()
    if "torch.Tensor" in bases and "grad" in scan.names and value.is_leaf:
        parts.append(value.grad)
    parts += [scan.guards.attribute(value, "__dict__")] if kind.__dictoffset__ else ()
    return tuple(parts)


def _is_only_measured(scan: Scan, value: Any) -> bool:
    """Whether code only asks for its layout. Then training it in place costs no trace."""
    if id(value) in scan.held:
        return False
    items = ((name, *held) for how, _, name, held in scan.guards.reads() if how == ITEM)
    words = {name for name, held in items if held is value}
    words.update(name for one in scan.definitions for name in one.cells if one.cells[name] is value)
    for parsed, *_ in scan.definitions:
        if any(words.intersection(statement.names) for statement in parsed.imports):
            return False
        codes = (
            one for one in bytecode.nested(parsed.code) if words & {*one.co_names, *one.co_freevars}
        )
        for use in (use for code in codes for use in uses.in_code(code)):
            chain = use.operand.chain
            for word, then in zip(chain, (*chain[1:], use.given_to), strict=False):
                if word in words and then not in (*_OF_LAYOUT, "from_dlpack"):
                    return False
    return bool(words)
