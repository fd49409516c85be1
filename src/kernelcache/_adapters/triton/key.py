"""The key of a Triton kernel, in its author's terms."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from triton.compiler import make_backend

from kernelcache._adapters.triton import toolchain
from kernelcache._adapters.triton.reach import Reach, name_of
from kernelcache._adapters.triton.specialisation import Specialisation
from kernelcache._core.key import ARGUMENT, Key, digest, to_json
from kernelcache._runtime import environment
from kernelcache._sources import files

_ALWAYS_NAMED = ("num_warps", "num_stages", "num_ctas")
_DIVISORS = ("alignment", "divisibility")
_DIGESTS = ("code", "source of ", "library ", "compiler ptxas")
# Facts past this number count by one digest, so that a header stays small.
_MAX_FACTS = 200


def kernel_key(
    given: Specialisation, backend: Any, options: Any, settings: Mapping[str, str], reach: Reach
) -> Key:
    """Raises Unencodable. `reach` is filled in on the way."""
    function = given.function
    arguments, shown = describe_arguments(given, reach)
    facts = bounded(reach.finish())
    constants = {function.arg_names[p[0]]: v for p, v in given.constexprs.items() if len(p) == 1}
    symbol = function.repr(SimpleNamespace(constants=constants, signature=given.signature))
    named, exact = _options(backend, options)
    # The parts above are for people. This one leaves nothing out.
    exact += [
        str(symbol).rpartition(".")[2],
        given.source_class.__name__,
        repr(given.target),
        repr(sorted(given.signature.items())),
        repr(
            sorted((path, attribute) for path, attribute in given.attributes.items() if attribute)
        ),
        repr(sorted(given.constexprs)),
    ]
    parts = {**facts, **arguments, **named, **toolchain.parts(given.target, settings)}
    parts["code"] = digest(to_json(exact))
    shown |= {name: text[:12] for name, text in parts.items() if name.startswith(_DIGESTS)}
    return Key(f"triton {name_of(function)}", parts, shown_constants(facts) | shown)


def file_key(
    path: str, target: Any, backend: Any, options: Any, settings: Mapping[str, str]
) -> Key:
    """For a compile of a file of IR."""
    named, exact = _options(backend, options)
    parts = {"source": files.hash_file(path), "code": digest(to_json([*exact, repr(target)]))}
    return Key(
        f"triton {os.path.basename(path)}", parts | named | toolchain.parts(target, settings)
    )


def describe_arguments(
    given: Specialisation, reach: Reach
) -> tuple[dict[str, str], dict[str, str]]:
    """The parts, and how to show those that are objects."""
    reach.describe("the kernel", given.function)
    reach.settle()
    parts, shown, seen = {}, {}, set()
    for name, path, kind in given.parameters():
        seen.add(path)
        if path in given.constexprs:
            value = given.constexprs[path]
            parts[ARGUMENT + name] = text = reach.describe(name, value)
            if text.startswith("a "):
                shown[ARGUMENT + name] = shown_object(value)
        else:
            parts |= _runtime_argument(ARGUMENT + name, str(kind), given.attributes.get(path) or ())
    # A source that was put together by hand may have constants where its signature has no type.
    for path in sorted(given.constexprs.keys() - seen):
        name = ".".join(map(str, path))
        parts[ARGUMENT + name] = reach.describe(name, given.constexprs[path])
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


def bounded(facts: Mapping[str, str]) -> dict[str, str]:
    items = list(facts.items())
    if len(items) <= _MAX_FACTS:
        return dict(items)
    return {**dict(items[:_MAX_FACTS]), "sources": digest(to_json(dict(items[_MAX_FACTS:])))}


def shown_constants(facts: Mapping[str, str]) -> dict[str, str]:
    redactor = environment.redactor()
    return {
        name: redactor.constant(_unwrapped(text))
        for name, text in facts.items()
        if name.startswith(("constant ", "value of "))
    }


def _unwrapped(text: str) -> str:
    return text[len("constexpr(") : -1] if text.startswith("constexpr(") else text


def _options(backend: Any, options: Any) -> tuple[dict[str, str], list[str]]:
    """Those worth naming, and all of them."""
    values, usual = _values(options), _defaults(backend.target)
    named = {
        name: text
        for name, text in values.items()
        if name in _ALWAYS_NAMED or text != usual.get(name)
    }
    return named, [f"{name}={text}" for name, text in sorted(values.items())]


@functools.cache
def _defaults(target: Any) -> dict[str, str]:
    return _values(make_backend(target).parse_options({}), libraries=False)


def _values(options: Any, *, libraries: bool = True) -> dict[str, str]:
    values = {name: repr(value) for name, value in vars(options).items() if name != "extern_libs"}
    # By content: their paths move with the installation.
    for name, path in options.extern_libs if libraries else ():
        values[f"library {name}"] = files.content_digest(path) or "missing"
    return values
