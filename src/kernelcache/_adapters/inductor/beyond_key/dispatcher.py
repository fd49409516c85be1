"""The kernels that others have registered for torch's own operators.

The dispatcher keeps them in C++. It says which file registered each, but not the function.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch._inductor.runtime.runtime_utils import cache_dir

from kernelcache._adapters import inductor
from kernelcache._adapters.inductor.beyond_key.owners import FOLDER, is_custom

# As in "AutogradCPU: registered at /src/ops.cpp:12 :: ...".
_KERNEL = r"\n(\w+)(?:\[alias\])?: registered at {}(.*?):\d+ ::"
_OTHER_DEVICES = ("XLA", "PrivateUse", "HPU", "IPU", "Lazy", "MAIA", "MTIA", "VE", "Vulkan")


class Unseen(NamedTuple):
    """Stands for a kernel whose code we do not have."""

    key: str
    file: str

    def __str__(self) -> str:
        return f"its {self.key} kernel from {os.path.basename(self.file)}"


def of_op(name: str) -> list[tuple[str, str]]:
    """The dispatch key and the file of each kernel."""
    return re.findall(_KERNEL.format(""), torch._C._dispatch_dump(name))


def kernels() -> dict[str, Any]:
    """By place."""
    found: dict[tuple[str, str], Any] = {}
    # Any look at a lazy module would run it.
    modules = (one for one in list(sys.modules.values()) if type(one) is ModuleType)
    files = (vars(module).get("__file__") for module in modules)
    generated = cache_dir()  # Inductor's own C++ kernels register nothing
    native = [file for file in map(str, files) if file.endswith(".so")]
    libraries = sum(not file.startswith(generated + os.sep) for file in native)
    for place, file in _listed(libraries + len(torch.ops.loaded_libraries)).items():
        if not (file.endswith(".py") and place in inductor.ever_registered):
            found[place] = Unseen(place[1], file)
    for library, registered in list(inductor.registered.items()):
        if library.m is not None:
            given = {place: one for place, (one, is_torchs) in registered.items() if not is_torchs}
            found = given | found
    return {
        f"the {key} kernel of {name}": found[name, key]
        for name, key in sorted(found)
        if not is_custom(name) and not any(device in key for device in _OTHER_DEVICES)
    }


@functools.lru_cache(maxsize=1)
def _listed(libraries: int) -> dict[tuple[str, str], str]:
    """Those from C++, or from before we were turned on. Asked again when a library was loaded."""
    dump = torch._C._dispatch_dump
    built_in = re.findall(r"registered at (.*?/)(?:build/)?aten/src/", dump("aten::add.Tensor"))[0]
    # The functions of torch.library register in their own name, on behalf of their caller.
    own = f"(?!{re.escape(built_in)}|{re.escape(FOLDER)}(?!library))"
    kernel = re.compile(_KERNEL.format(own))
    names = (name for name in torch._C._dispatch_get_all_op_names() if not is_custom(name))
    return {
        (name, key): file
        for name in names
        for key, file in kernel.findall(dump(name))
        if name.startswith("aten::") or not file.startswith(FOLDER)
    }
