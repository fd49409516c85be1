"""The arguments of a CuTe function, as a trace sees them: types, not data."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import sys
import typing
from typing import Any

from kernelcache.adapter import (
    Text,
    digest,
    encode,
    fields_of,
    show,
)

_RUNTIME = "cutlass.cute.runtime"
_HANDLES = ("CUstream", "CUevent", "cudaStream_t", "cudaEvent_t")


def annotation_of(parameter: inspect.Parameter, function: Any) -> Any:
    annotation = parameter.annotation
    # The DSL evaluates a quoted annotation in just this way.
    return eval(annotation, function.__globals__) if isinstance(annotation, str) else annotation


def without_data(value: Any, annotation: Any = None, *, is_adapted: bool = True) -> Any:
    """Replaces what the kernel gets at launch. A constant is left whole for the scan.

    The DSL turns an array into a tensor, except in a NamedTuple: there a trace can read it.
    """
    cutlass = sys.modules["cutlass"]
    if cutlass.Constexpr in (annotation, typing.get_origin(annotation)):
        return value
    kind = type(value)
    numeric = cutlass.cutlass_dsl.Numeric
    if (
        kind in (bool, int, float)
        and isinstance(annotation, type)
        and issubclass(annotation, numeric)
    ):
        return Text(f"any {kind.__name__}")
    if (
        issubclass(kind, numeric)
        and type(value.value) in (bool, int, float)
        and annotation is not None
    ):
        return Text(f"any {kind.__name__}")
    if kind in (tuple, list):
        return kind(without_data(item, is_adapted=is_adapted) for item in value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        named = zip(kind._fields, value, strict=True)
        return (kind, *(_field(kind, name, item, False) for name, item in named))
    if dataclasses.is_dataclass(kind):
        fields = fields_of(value).items()
        return (kind, {name: _field(kind, name, item, is_adapted) for name, item in fields})
    if kind.__name__ == "_FakeTensor" and kind.__module__ == _RUNTIME:
        # Its symbolic sizes may be shared with another's, which only the scan can tell.
        return Text(f"{value.element_type}{value.shape}:{value.stride}".replace(" ", ""), value)
    text = _type_of(value) if is_adapted or kind.__module__ not in ("numpy", "torch") else None
    return value if text is None else Text(text)


def _field(record: type, name: str, value: Any, is_adapted: bool) -> Any:
    annotations = (getattr(cls, "__annotations__", {}) for cls in record.__mro__)
    annotation = next((each[name] for each in annotations if name in each), "")
    # By its text, for it may be quoted.
    return value if "Constexpr" in str(annotation) else without_data(value, is_adapted=is_adapted)


def _type_of(value: Any) -> str | None:
    kind = type(value)
    name, home = kind.__name__, str(kind.__module__)
    if home.startswith("cuda.") and name in _HANDLES:
        return name
    if home == _RUNTIME and name == "_Pointer":
        return f"pointer to {value.dtype} in {value.memspace}, aligned to {value._assumed_align}"
    if home == _RUNTIME and name == "_Tensor":
        own = getattr(value, "_tvm_ffi_tensor", None)
        where = f"{own.device.type}:{own.device.index} {own.dtype}" if own is not None else ""
        # The key has the layout as the IR will: a dynamic size only by what divides it.
        layout = repr((value.__cache_key__[1:], value.memspace, value._use_32bit_stride, where))
        sizes = zip(value.shape, value.dynamic_shapes_mask, strict=True)
        shape = ",".join("?" if is_dynamic else str(size) for size, is_dynamic in sizes)
        return f"{value.element_type}({shape}) #{digest(layout)[:16]}"
    if home == "torch" and name == "Tensor":
        return f"{value.dtype}{tuple(value.shape)}:{value.stride()} on {value.device}"
    if home == "numpy" and name == "ndarray":
        return f"{value.dtype}{value.shape}:{value.strides}"
    return None


def shown(value: Any) -> str:
    """For people, and for no key."""
    with contextlib.suppress(Exception):  # a value of the user's may refuse any of this
        text = _type_of(value)
        return text or show(encode(value))
    return re.sub(r"^_", "", type(value).__name__)
