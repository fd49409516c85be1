"""The PTX of a TileLang kernel. TileLang goes from CUDA source straight to a cubin."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Mapping

from kernelcache._inputs.files import packages
from kernelcache._reports.kernels import tools
from kernelcache._reports.kernels.tools import Absent

SOURCE = "device source"
_OWN_WAY = "In the program, `kernel.export_ptx(path)` writes it."


def compile_to_ptx(source: bytes, parts: Mapping[str, str]) -> str:
    """`parts` are those of the entry's key. Raises Absent."""
    target, version = parts.get("target", ""), parts.get("compiler tilelang", "").split(" ")[0]
    if parts.get("back end") == "cutedsl" or not (arch := re.match(r"sm_\d+[af]?", target)):
        raise Absent("its back end makes no CUDA source. --ir prints what it does make.")
    # A flag can name a program to run, so none is ever taken from an entry.
    if parts.get("flags") != "none":
        raise Absent(f"TileLang keeps none, and it has compiler flags of its own. {_OWN_WAY}")
    try:
        installed = importlib.metadata.version("tilelang")
    except importlib.metadata.PackageNotFoundError:
        installed = ""
    if installed.partition("+")[0] != version.partition("+")[0]:
        raise Absent(f"making it takes the headers of TileLang {version}. {_OWN_WAY}")
    root = packages.location("tilelang")
    flags = [
        "-std=c++20",
        f"-arch={arch[0]}",
        f"-I{root}/src",
        f"-I{root}/3rdparty/cutlass/include",
    ]
    if parts.get("option tl.enable_fast_math") in ("true", "1"):
        flags.append("--use_fast_math")
    _, made = tools.run("nvcc", "-ptx", *flags, "kernel.cu", given={"kernel.cu": source})
    return made.get("kernel.ptx", b"").decode(errors="replace")
