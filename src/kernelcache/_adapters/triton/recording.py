"""A specialisation as plain data, from which another process can ask for the same kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import triton
from triton import language
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from kernelcache._adapters.triton import launchers
from kernelcache._adapters.triton.key import usual_options
from kernelcache._adapters.triton.specialisation import Specialisation
from kernelcache.adapter import (
    Uncacheable,
    decode,
    encode,
    find,
    is_ahead,
    place_of,
    reference,
    resolve,
)

# These follow from the target, or hold the paths of this installation.
_DERIVED = ("extern_libs", "arch")


def _layers(thing: Any) -> Iterator[Any]:
    """An autotuner, a heuristic and an instrumented kernel each hold the next."""
    for _ in range(8):
        yield thing
        if isinstance(thing, triton.JITFunction):
            return
        thing = getattr(thing, "jit_kernel", None) or thing.fn


def _place(function: Any) -> dict[str, Any]:
    if function.__module__.startswith("torch._inductor.runtime.compile_tasks"):
        raise Uncacheable("its source is generated while the program runs")
    return place_of(function, lambda found: any(layer is function for layer in _layers(found)))


def _function(place: Mapping[str, Any]) -> Any:
    try:
        *_, function = _layers(find(place))
    except AttributeError as error:
        raise Uncacheable(f"{place['function']} is not a Triton kernel ({error})") from None
    return function


def _encode(value: Any) -> Any:
    return encode(value, _tagged)


def _tagged(value: Any) -> Any:
    """The tag says that the string "fp32" is not the dtype."""
    if type(value) is language.constexpr:
        return ["tl.constexpr", _encode(value.value)]
    if type(value) is language.dtype:
        return ["tl.dtype", value.name]
    return ["triton.jit", _place(value)] if isinstance(value, triton.JITFunction) else None


def _decode(encoded: Any) -> Any:
    return decode(encoded, _TAGS)


_TAGS = {
    "tl.constexpr": lambda value: language.constexpr(_decode(value)),
    "tl.dtype": language.dtype,
    "triton.jit": _function,
}


def describe(given: Specialisation) -> dict[str, Any]:
    """Raises Uncacheable."""
    usual = vars(usual_options(given.target))
    parsed = vars(make_backend(given.target).parse_options(dict(given.options)))
    if parsed["extern_libs"] != usual["extern_libs"]:
        raise Uncacheable("it links libraries by their paths")
    options = {
        name: value
        for name, value in parsed.items()
        if name not in _DERIVED and value != usual[name]
    }
    return {
        **_place(given.function),
        "source": reference(given.source_class),
        "target": [given.target.backend, given.target.arch, given.target.warp_size],
        "signature": [[name, _encode(kind)] for name, kind in given.signature.items()],
        "constexprs": _encode(dict(given.constexprs)),
        "attributes": _encode({path: value for path, value in given.attributes.items() if value}),
        "options": _encode(options),
    }


def replay(data: Mapping[str, Any], is_retargeted: bool) -> None:
    source_class = resolve(data["source"]) if data["source"].startswith("triton.") else None
    if not (isinstance(source_class, type) and issubclass(source_class, triton.compiler.ASTSource)):
        raise Uncacheable(f"{data['source']} is no kind of Triton source")
    signature = {name: _decode(kind) for name, kind in data["signature"]}
    source = source_class(
        _function(data), signature, _decode(data["constexprs"]), _decode(data["attributes"])
    )
    target = None if is_retargeted else GPUTarget(*data["target"])
    kernel = triton.compiler.compile(source, target, _decode(data["options"]))
    if is_ahead():  # the job's own host has the driver
        launchers.build(kernel)
