"""A library of CPU code: whether another process can use it, and loading it there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from numba.core.runtime import rtsys

from kernelcache.adapter import Miss, Uncacheable, digest

# numba counts the functions that it compiles, and puts the number in their names. Two closures
# from two processes could get one name, and LLVM would then call one for the other.
_COUNTED_NAME = r"B[2-9]v\d{1,8}B"
_THREAD_SYMBOLS = ("thread", "parallel", "sched")


def unique_numbers() -> Iterator[int]:
    """Random, so that forked processes do not repeat each other. Each has 18 digits."""
    return iter(lambda: int.from_bytes(os.urandom(7), "big") + 10**17, None)


def _holds_address(text: str) -> bool:
    """numba marks the addresses that it puts into code, but an `@intrinsic` need not."""
    if re.search(r"inttoptr \(i64 \d{6,}", text):
        return True
    if numbers := {int(number) for number in re.findall(r"\bi64 (\d{10,15})\b", text)}:
        with open("/proc/self/maps", "rb") as file:
            ranges = [[int(end, 16) for end in line.split()[0].split(b"-")] for line in file]
        return any(start <= number < end for number in numbers for start, end in ranges)
    return False


def _refusal(library: Any, text: str, symbols: list[str]) -> str:
    if library.has_dynamic_globals or _holds_address(text):
        return "its code holds an address in this process"
    if "_rebuild_reduction" in text:
        return "its code holds a Python function"
    if re.search(_COUNTED_NAME, text):
        return "it calls code that was compiled without kernelcache"
    if "set_num_threads" in symbols:
        return "its code holds this host's number of threads"
    if not all(map(llvm.address_of_symbol, symbols)):
        return "it is recursive through another function, or with other types"
    return ""


def describe(library: Any) -> dict[str, Any]:
    """The outside `symbols` that it needs, and a digest of its `code`. Raises Uncacheable."""
    module = library._final_module
    declared = (
        one.name for one in (*module.functions, *module.global_variables) if one.is_declaration
    )
    in_runtime = {one.name for one in rtsys.library.get_defined_functions()}
    symbols = sorted({name for name in declared if not name.startswith("llvm.")} - in_runtime)
    if why := _refusal(library, text := str(module), symbols):
        raise Uncacheable(why, quiet=True)
    # Names and pickles differ between two compiles of the same function.
    text = re.sub(r"v\d{18}B", "", text)  # an error message holds a name too
    lines = re.sub(r'[@%$]("[^"]*"|[-\w.$]+)|^[-\w.$"]+:.*|;.*', "", text, flags=re.M).splitlines()
    code = sorted(
        line
        for line in lines
        if not line.startswith(("source_filename", "!")) and 'c"\\80' not in line
    )
    return {"symbols": symbols, "code": digest(code)}


def prepare(context: Any, symbols: list[str]) -> None:
    """LLVM ends the process if a symbol is missing.

    numba's own cache refreshes the whole context here, which takes longer than all else in a hit.
    """
    rtsys.initialize(context)
    for name in symbols:
        if llvm.address_of_symbol(name):
            continue
        if name.startswith("_numba_hashsecret"):
            __import__("numba.cpython.hashing")
        elif any(word in name for word in _THREAD_SYMBOLS):
            __import__("numba.np.ufunc.parallel", fromlist=["_"])._launch_threads()
        if not llvm.address_of_symbol(name):
            raise Miss(f"its code calls {name}, which this process has not loaded")
