"""What one run of gcc, clang, nvcc, hipcc or NVRTC reads, given its flags."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from kernelcache._inputs import flags, headers, programs
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.states import FILE, HOST, PROGRAM, VARIABLE

_HEADER_FOLDERS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_OF_ALL = (
    *(*_HEADER_FOLDERS, "LIBRARY_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH", "LD_RUN_PATH"),
    *("SOURCE_DATE_EPOCH", "CCC_OVERRIDE_OPTIONS"),
)
# These hold flags, or choose tools.
_VARIABLES = {
    "nvcc": (
        *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "PTXAS_FLAGS", "CUDAFE_FLAGS"),
        *("NVVM_FLAGS", "OCG_FLAGS", "NVLINK_FLAGS", "INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES"),
    ),
    "hipcc": (
        *("HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND", "HIP_PLATFORM", "HIP_PATH"),
        *("HIP_CLANG_PATH", "ROCM_PATH", "HIP_DEVICE_LIB_PATH", "HCC_AMDGPU_TARGET"),
    ),
}
_IMPLIED = {".cu": "cuda_runtime.h", ".hip": "hip/hip_runtime.h"}
_HOST_COMPILER = re.compile(r"(?:-ccbin|--compiler-bindir)[=\s]+(\S+)")
_OUTPUT = re.compile(r"(?:^|\s)(?:-o|--output-file|-MF)[=\s]*(\S+)")
_BINARY = re.compile(r"\.(a|o|so|cubin|bc|fatbin)(\.\d+)*$")


def add_run(
    manifest: Manifest,
    compilers: Sequence[str],
    arguments: Sequence[str],
    cwd: str,
    variables: Mapping[str, str],
) -> headers.Search:
    """`compilers` are paths. The result takes any source that is in no file."""
    kinds = {found[1] for path in compilers if (found := programs.C_COMPILER.search(path))}
    with_flags = [name for kind in kinds for name in _VARIABLES.get(kind, ())]
    for name in (*_OF_ALL, *with_flags):
        manifest.add(VARIABLE, name)
    quoted = [f'"{word}"' if " " in word and os.path.exists(word) else word for word in arguments]
    text = "\n".join([*quoted, *(variables.get(name, "") for name in with_flags)])
    for path in _OUTPUT.findall(text):
        manifest.note_made(os.path.join(cwd, path))

    def listed(*names: str) -> list[str]:
        values = filter(None, map(variables.get, names))
        return [os.path.join(cwd, item) for value in values for item in value.split(os.pathsep)]

    named = flags.Flags(text, cwd, listed("LIBRARY_PATH"))
    if "nvcc" in kinds:
        host = [*_HOST_COMPILER.findall(named.text), variables.get("NVCC_CCBIN") or "gcc"][0]
        manifest.add(PROGRAM, host)
        compilers = [*compilers, *programs.identify(host).compilers]
    if programs.FOR_THIS_HOST.search(named.text):
        manifest.add(HOST, "CPU", "CPU features")
        if kinds & _VARIABLES.keys():
            manifest.add(HOST, "GPU", "GPU model")
    homes = [os.path.dirname(os.path.dirname(path)) for path in compilers]
    system = headers.system_folders([*homes, "/usr"] if kinds else homes)
    search = headers.Search(manifest, named.folders + listed(*_HEADER_FOLDERS), system)
    search.add_text("".join(f'#include "{name}"\n' for name in named.headers), cwd)
    given = [os.path.join(cwd, word) for word in arguments if not word.startswith("-")]
    for path in dict.fromkeys([*named.files, *filter(os.path.isfile, given)]):
        manifest.add(FILE, path)
        if not _BINARY.search(path):
            search.add_file(path)
        if implied := _IMPLIED.get(os.path.splitext(path)[1]):
            search.add_text(f"#include <{implied}>", cwd)
    return search
