"""The key of a Triton kernel, in its author's terms."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from triton import knobs
from triton.compiler import make_backend

from kernelcache._adapters.triton.scan import KERNEL, LINE, KernelScan
from kernelcache._adapters.triton.specialisation import Specialisation
from kernelcache.adapter import ARGUMENT, Inputs, digest, redacted

_ALWAYS_NAMED = ("num_warps", "num_stages", "num_ctas")
_DIVISORS = ("alignment", "divisibility")
# Inputs past this number count by one digest, so that a header stays small.
_MAX_INPUTS = 200


def add_kernel(inputs: Inputs, given: Specialisation, scan: KernelScan, options: Any) -> None:
    """`scan` is filled in on the way."""
    function = given.function
    arguments, shown = describe_arguments(given, scan)
    found = scan.finish()
    # An assertion or a sanitizer prints its line even where line information is off.
    asserts = options.debug or getattr(options, "instrumentation_mode", "")
    if knobs.compilation.disable_line_info and not asserts:
        found = {name: value for name, value in found.items() if not name.startswith(LINE)}
    constants = {function.arg_names[p[0]]: v for p, v in given.constexprs.items() if len(p) == 1}
    symbol = function.repr(SimpleNamespace(constants=constants, signature=given.signature))
    # The other inputs are for people. This one leaves nothing out.
    exact = [
        str(symbol).rpartition(".")[2],
        given.source_class.__name__,
        repr(given.target),
        repr(sorted(given.signature.items())),
        repr(
            sorted((path, attribute) for path, attribute in given.attributes.items() if attribute)
        ),
        repr(sorted(given.constexprs)),
    ]
    add_reached(inputs, found)
    for name, text in arguments.items():
        inputs.value(name, text, shown=shown.get(name))
    inputs.value("code", digest(exact)[:32])


def add_reached(inputs: Inputs, found: Mapping[str, str]) -> None:
    items = list(found.items())
    for name, text in items[:_MAX_INPUTS]:
        if name.startswith(("constant ", "value of ")):
            inputs.value(name, text, shown=redacted(_unwrapped(text)))
        else:
            inputs.value(name, text, shown=None if name.startswith("variable ") else text[:32])
    if items[_MAX_INPUTS:]:
        inputs.value("sources", digest(dict(items[_MAX_INPUTS:])))


def describe_arguments(
    given: Specialisation, scan: KernelScan
) -> tuple[dict[str, str], dict[str, str]]:
    """The parts, and how to show those that are objects."""
    scan.describe(KERNEL, given.function)
    scan.settle()
    parts, shown, seen = {}, {}, set()
    for name, path, kind in given.parameters():
        seen.add(path)
        if path in given.constexprs:
            value = given.constexprs[path]
            parts[ARGUMENT + name] = text = scan.describe(name, value)
            if text.startswith("a "):
                shown[ARGUMENT + name] = shown_object(value)
        else:
            parts |= _runtime_argument(ARGUMENT + name, str(kind), given.attributes.get(path) or ())
    # A source that was put together by hand may have constants where its signature has no type.
    for path in sorted(given.constexprs.keys() - seen):
        name = ".".join(map(str, path))
        parts[ARGUMENT + name] = scan.describe(name, given.constexprs[path])
    return parts, shown


def shown_object(value: object) -> str:
    text = repr(value)
    return f"a {type(value).__name__}" if " at 0x" in text else text


def _runtime_argument(name: str, kind: str, attributes: Any) -> dict[str, str]:
    known = dict(attributes)
    divisor = known.pop("tt.divisibility", None)
    parts = {name: kind} | {f"{name} {other}": str(value) for other, value in known.items()}
    if kind.startswith("*"):
        parts[f"{name} alignment"] = f"{divisor} bytes" if divisor else "none"
    elif divisor or (kind[0] in "iu" and kind[1:] != "1"):
        parts[f"{name} divisibility"] = str(divisor or "none")
    return parts


def in_brief(parts: Mapping[str, str]) -> str:
    """For an event. `*fp16:16` is Triton's own spelling of an aligned pointer."""
    said: dict[str, str] = {}
    for part, text in parts.items():
        name, _, aspect = part.removeprefix(ARGUMENT).partition(" ")
        if part in ("num_warps", "num_stages") or (part.startswith(ARGUMENT) and not aspect):
            said[name] = text
        elif part.startswith(ARGUMENT) and aspect in _DIVISORS and text != "none":
            said[name] += f":{text.split()[0]}"
    return ", ".join(f"{name}={text}" for name, text in said.items())


def _unwrapped(text: str) -> str:
    return text[len("constexpr(") : -1] if text.startswith("constexpr(") else text


def add_options(inputs: Inputs, backend: Any, options: Any) -> None:
    """Names those that a reason may have to show, and counts all."""
    values, usual = _values(options), _defaults(backend.target)
    for name, text in values.items():
        if name in _ALWAYS_NAMED or text != usual.get(name):
            inputs.value(name, text)
    inputs.value("code of the options", digest([values, repr(backend.target)])[:32])


@functools.cache
def _defaults(target: Any) -> dict[str, str]:
    return _values(usual_options(target), libraries=False)


def usual_options(target: Any) -> Any:
    fusion = knobs.language.default_fp_fusion  # Triton 3.9 warns unless it is given
    return make_backend(target).parse_options({"enable_fp_fusion": fusion})


def _values(options: Any, *, libraries: bool = True) -> dict[str, str]:
    values = {name: repr(value) for name, value in vars(options).items() if name != "extern_libs"}
    # By content: their paths move with the installation.
    for name, path in options.extern_libs if libraries else ():
        values[f"library {name}"] = Inputs().file(path) or "missing"
    return values
