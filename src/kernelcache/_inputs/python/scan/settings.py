"""The global state of torch and JAX that scanned code can read.

No list of their settings stays complete, so this goes by form. An attribute that holds plain
data counts by its value. A function that is named like a question is asked, and counts by its
answer. One that cannot be asked makes the compile uncacheable.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache._inputs.process import DEVICE_QUERIES
from kernelcache._inputs.python import internals
from kernelcache._inputs.python.scan import Scan
from kernelcache._model.fast_path import MISSING
from kernelcache._model.patterns import pattern

PACKAGES = ("torch", "jax")
_QUESTION = pattern(
    r"_?(get|is|are|has|can|current|default|initial)_\w+|\w+_(enabled|count|\w*library)"
)
# The answer follows from the arguments, or tells where code runs and not what it is.
_HARMLESS = pattern(
    r"is_(tensor|storage|floating_point|complex|conj|neg|nonzero|same_size|signed|fake|inference)"
    r"|is_(available|initialized|built|\w*compiling|current_stream_capturing)|_is_(compiled|cow_tensor)"
    r"|(current|default)_(stream|device|blas_handle)|can_cast|get_device|_cuda_getCurrentRawStream"
)
# These fill in the default type and device.
_FACTORIES = (
    "empty",
    "zeros",
    "ones",
    "full",
    "tensor",
    "arange",
    "finfo",
    "randn",
    "empty_strided",
)
_DEVICES = ("torch.cuda.", "torch.accelerator.", "torch.xpu.", "jax.")
_PLAIN = (bool, int, float, str, type(None))
_MAX_DEPTH = 6


def add_holder(scan: Scan, name: str, holder: Any) -> None:
    if not any(holder is known for _, known in scan.setting_holders):
        scan.setting_holders.append((name, holder))


def add_chain(scan: Scan, name: str, owner: Any, chain: tuple[str, ...]) -> None:
    """For `owner.a.b`, where `owner` is one of their modules or objects."""
    value, name = _logged(scan, owner, chain[0]), f"{name}.{chain[0]}"
    if value is MISSING or not scan.first_time("setting", name, chain[1:]):
        return
    if _is_plain(value):
        if not chain[0].startswith("__") and name.count(".") > 1 and _is_setting(owner, chain[0]):
            scan.note(f"mode {name}", scan.guards.ask(internals.shown_setting, owner, chain[0]))
    elif chain[0] in ("group", "GroupMember") and name.startswith("torch.distributed"):
        for question in ("get_rank", "get_world_size"):  # their WORLD tells both
            add_chain(scan, name.rpartition(".")[0], owner, (question,))
    elif callable(value):
        add_function(scan, name, value)
    elif str(getattr(value, "__name__", type(value).__module__)).startswith(PACKAGES):
        if chain[1:]:
            add_chain(scan, name, value, chain[1:])
        elif name.count(".") < _MAX_DEPTH:
            add_holder(scan, name, value)


def add_function(scan: Scan, name: str, function: Callable[..., Any]) -> None:
    short = name.rpartition(".")[2]
    if isinstance(function, type) or not scan.first_time("question", name):
        return
    if name.startswith("torch.") and short in _FACTORIES:
        add_chain(
            scan, "torch", scan.guards.once(internals.loaded, "torch"), ("get_default_dtype",)
        )
    elif short in DEVICE_QUERIES or _HARMLESS.fullmatch(short) or not _QUESTION.fullmatch(short):
        return
    elif name.startswith(_DEVICES) and short != "device_count":  # asking would start CUDA
        scan.names.add("get_device_properties" if "torch.cuda." in name else "device_kind")
    elif (answers := scan.guards.ask(internals.answers, function)) is None:
        scan.give_up(f"it calls {name}, whose answer depends on state that we cannot see")
    else:
        scan.note(f"mode {name}", answers)


def add_named(scan: Scan) -> None:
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


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or type(value).__name__ == "dtype"


def _is_setting(owner: object, name: str) -> bool:
    """A plain module's own data is counted with the monkeypatches."""
    return type(owner) is not ModuleType or name not in vars(owner)


def _logged(scan: Scan, owner: object, name: str) -> Any:
    if type(owner) is ModuleType:
        return scan.guards.item(vars(owner), name)
    return scan.guards.once(internals.setting, owner, name)
