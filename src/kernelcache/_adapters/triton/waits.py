"""Whether a kernel's IR shows a way to wait for another rank. In doubt it does.

This is evidence and no proof: a plain store may reach a peer's memory too. But only waiting hangs.
"""

from __future__ import annotations

import re
from typing import Any

_OPERATION = re.compile(r'^ *(?:%[^=\n]*= )?"?([a-z_]\w*\.[\w.]+)(.*)', re.MULTILINE)
# The dialects whose operations all stay on one GPU, and such operations of Triton's own.
_DIALECTS = {"arith", "math", "scf", "cf", "ub", "gpu", "ttg", "ttng", "gluon"}
_KNOWN = re.compile(
    r"llvm\.intr\.assume|tt\.(?:func|call|return|load|store|addptr|advance|make_\w+|get_\w+|splat"
    r"|unsplat|broadcast|expand_dims|reshape|trans|cat|join|split|bitcast|ptr_to_int|fp_to_fp"
    r"|clampf|mulhiui|precise_\w+|dot|dot_scaled|(?:reduce|scan|map_elementwise)(?:\.return)?"
    r"|histogram|gather|print|assert|descriptor_\w+|atomic_rmw|atomic_cas)"
)
_MATH_LIBRARY = re.compile(r'symbol = "__(?:nv|ocml)_')
# From the loop's first line to its last, which is indented alike.
_WHILE = re.compile(
    r"^( *)(?:%[^=\n]*= )?scf\.while\b(.*?)^\1\} do \{(.*?)^\1\}", re.MULTILINE | re.DOTALL
)
# What can see a flag change: an atomic, an uncached load, a load of one value, or a function.
_POLL = re.compile(
    r"tt\.atomic|tt\.call|isVolatile = true|cacheModifier = c[vg]"
    r"|tt\.load [^\n]*: !tt\.ptr<(?!tensor)"
)


def why_may_wait(kernel: Any) -> str:
    text = kernel.asm.get("ttir") or kernel.asm.get("ttgir")  # Gluon has only the second
    if not text:
        return "its IR was not kept"
    for name, rest in _OPERATION.findall(text):
        if name.startswith("tt.atomic") and re.search(r"(?<!%)\bsys\b", rest.partition("%")[0]):
            return "it has an atomic of the scope sys"
        if not _is_local(name, rest):
            return f"it has {name}"
    for _, condition, body in _WHILE.findall(text):
        if "tt.load" in condition or _POLL.search(condition + body):
            return "it has a loop that may spin on a flag"
    return ""


def _is_local(name: str, rest: str) -> bool:
    if name == "tt.extern_elementwise":
        return bool(_MATH_LIBRARY.search(rest))
    if name == "tt.elementwise_inline_asm":
        return "pure = true" in rest and not re.search(r"!tt\.ptr|i64\b", rest)
    return name.partition(".")[0] in _DIALECTS or bool(_KNOWN.fullmatch(name))
