"""The process-wide state of torch, NumPy and JAX that scanned code can read.

An attribute that holds plain data counts by its value, and a function that `known` lists as a
setting by its answer. Arithmetic counts with the modes that it obeys, such as the default dtype.
"""

from __future__ import annotations

import opcode
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache._inputs.process import DEVICE_QUERIES
from kernelcache._inputs.python import bytecode, in_effect, internals, known
from kernelcache._inputs.python.known import Sort
from kernelcache._inputs.python.scan import Scan
from kernelcache._model import MISSING, pattern
from kernelcache._model.key import digest

PACKAGES = ("torch", "jax", "numpy")
_QUESTION = pattern(
    r"_?(get|is|are|has|can|current|default|initial)_\w+|\w+_(enabled|count|\w*library)"
)
# The answer follows from the arguments, or tells where code runs and not what it is.
_HARMLESS = pattern(
    r"is_(tensor|storage|floating_point|complex|conj|neg|nonzero|same_size|signed|fake|inference)"
    r"|is_(available|initialized|built|\w*compiling|current_stream_capturing)|_is_(compiled|cow_tensor)"
    r"|(current|default)_(stream|device|blas_handle)|can_cast|get_device|_cuda_getCurrentRawStream"
)
_DEVICES = ("torch.cuda.", "torch.accelerator.", "torch.xpu.", "jax.")
_PLAIN = (bool, int, float, str, type(None))
_OF_AUTOGRAD = {"requires_grad", "grad_fn", "is_leaf", "is_inference"}
_MAX_DEPTH = 6
_HANDLED = opcode.opmap["POP_EXCEPT"]


def add_holder(scan: Scan, name: str, holder: Any) -> None:
    if not any(holder is known for _, known in scan.setting_holders):
        scan.setting_holders.append((name, holder))


def add_chain(scan: Scan, name: str, owner: Any, chain: tuple[str, ...]) -> None:
    """For `owner.a.b`, where `owner` is one of their modules or objects."""
    value, name = _logged(scan, owner, chain[0]), f"{name}.{chain[0]}"
    if value is MISSING or not scan.first_time("setting", name, chain[1:]):
        return
    if _is_plain(value) or (type(value) is dict and not isinstance(owner, ModuleType)):
        if not chain[0].startswith("__") and name.count(".") > 1 and _is_setting(owner, chain[0]):
            scan.note(f"mode {name}", scan.guards.ask(in_effect.shown_setting, owner, chain[0]))
    elif callable(value):
        add_function(scan, name, value)
    elif str(getattr(value, "__name__", type(value).__module__)).startswith(PACKAGES):
        if chain[1:]:
            add_chain(scan, name, value, chain[1:])
        elif name.count(".") < _MAX_DEPTH:
            add_holder(scan, name, value)


def add_function(scan: Scan, name: str, function: Callable[..., Any]) -> None:
    if not scan.first_time("question", name) or (verdict := known.of(function, name)) is None:
        return
    if verdict.sort is Sort.PURE and verdict.asks:
        add_modes(scan, verdict.asks)
    elif verdict.sort is Sort.SETTING:
        if answers := scan.guards.ask(in_effect.answers, function):
            scan.settings.add(verdict.name)
            scan.note(f"mode {verdict.name}", answers)
    elif name.startswith("torch.distributed.") and name.endswith((".group", ".GroupMember")):
        module = scan.guards.once(internals.loaded, "torch.distributed")
        for question in ("get_rank", "get_world_size"):  # their WORLD tells both
            add_chain(scan, "torch.distributed", module, (question,))
    elif verdict.sort is Sort.UNKNOWN and not scan.by_file and not isinstance(function, type):
        _add_unlisted(scan, name, function)


def _add_unlisted(scan: Scan, name: str, function: Callable[..., Any]) -> None:
    """For code that a library runs where we may not watch it. Its names tell the questions."""
    short = name.rpartition(".")[2]
    if short in DEVICE_QUERIES or _HARMLESS.fullmatch(short) or not _QUESTION.fullmatch(short):
        return
    if name.startswith(_DEVICES):  # asking would start CUDA
        scan.names.add("get_device_properties" if "torch.cuda." in name else "device_kind")
    elif (answers := scan.guards.ask(in_effect.answers, function)) is None:
        scan.give_up(f"it calls {name}, whose answer depends on state that we cannot see")
    else:
        scan.note(f"mode {name}", answers)


def add_modes(scan: Scan, package: str) -> None:
    """Those that differ from their defaults. A library that traces changes the others itself."""
    if package not in scan.modes:
        scan.modes.add(package)
        for name, value in scan.guards.ask(in_effect.modes, package):
            if scan.by_file or name == "torch's default dtype":
                scan.note(f"mode {name}", value)


def add_import(scan: Scan, name: str) -> None:
    """For an import in a module that counts by its file, and so may read any name that it has."""
    if (package := name.partition(".")[0]) in PACKAGES:
        for each in dict.fromkeys((package, name)):
            if isinstance(module := scan.guards.item(sys.modules, each), ModuleType):
                add_holder(scan, each, module)


def add_callbacks(scan: Scan) -> bool:
    """Returns whether there is new code to read."""
    if not (scan.by_file and "numpy" in scan.packages and "numpy" in sys.modules):
        return False
    if scan.first_time("NumPy's callbacks") and (
        given := scan.guards.ask(in_effect.numpys_callbacks)
    ):
        scan.bind("NumPy's formatter or error handler", given, "code")
        return True
    return False


def add_named(scan: Scan) -> None:
    if "numpy" in scan.packages:  # any array may be turned into text
        add_modes(scan, "numpy")
        if "numpy" in sys.modules and (names := scan.guards.ask(in_effect.numpys_type_names)):
            scan.note("mode numpy.sctypeDict", names)
    # A DSL's trace uses tensors only for their shapes, unless it reads their values.
    uses_values = not scan.dsl_modules or not scan.names.isdisjoint(("item", "tolist", "numpy"))
    if scan.by_file and "torch" in scan.modes and uses_values:
        scan.note("mode torch's CPU", scan.guards.ask(in_effect.torchs_cpu))
    if scan.by_file and "jax" in scan.modes and uses_values:  # these choose the device
        scan.names.add("device_kind")
        scan.note("mode JAX's plugins", str(scan.guards.ask(internals.exists, "jax_plugins")))
    if scan.by_file and "torch" in scan.modes and (uses_values or scan.names & _OF_AUTOGRAD):
        scan.note("mode torch's thread", scan.guards.ask(in_effect.torchs_thread))
    if scan.by_file and _is_named_by_project(scan, {"RecursionError"}):
        scan.give_up("it may catch a RecursionError, which depends on its caller's depth")
    if scan.by_file and _may_catch_warnings(scan):
        filters = scan.guards.ask(in_effect.raising_warnings)
        scan.inputs |= {"mode warnings.filters": digest(filters)} if filters else {}
    for name, holder in scan.setting_holders:  # grows on the way
        is_module = type(holder) is ModuleType
        words = scan.names | scan.strings
        if is_module:
            words.intersection_update(scan.guards.once(internals.names_in, holder))
        for word in sorted(words):
            if (
                word.isidentifier()
                and not word.startswith("__")
                and (word in scan.names or not is_module or _QUESTION.fullmatch(word))
            ):
                add_chain(scan, name, holder, (word,))


def _may_catch_warnings(scan: Scan) -> bool:
    """Whether the project's code names a warning, or handles any exception."""
    words = {word for word in scan.names if word.endswith("Warning") or word == "warn"}
    own = (one.parsed.code for one in scan.definitions if internals.is_projects(one.namespace))
    codes = (inner for code in own for inner in bytecode.nested(code))
    return _is_named_by_project(scan, words) or any(_HANDLED in one.co_code[::2] for one in codes)


def _is_named_by_project(scan: Scan, words: set[str]) -> bool:
    naming = (each for each in scan.definitions if not words.isdisjoint(each.parsed.names))
    return any(internals.is_projects(each.namespace) for each in naming)


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or type(value).__name__ == "dtype"


def _is_setting(owner: object, name: str) -> bool:
    """A plain module's own data is counted with the monkeypatches."""
    return type(owner) is not ModuleType or name not in vars(owner)


def _logged(scan: Scan, owner: object, name: str) -> Any:
    if type(owner) is ModuleType:
        return scan.guards.item(vars(owner), name)
    return scan.guards.once(in_effect.setting, owner, name)
