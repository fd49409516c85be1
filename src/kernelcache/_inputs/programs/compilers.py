"""What one run of gcc, clang, nvcc, hipcc or NVRTC reads, given its flags."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Mapping, Sequence

from kernelcache._inputs import files
from kernelcache._inputs.absent import TOOLCHAIN_FILE
from kernelcache._inputs.files import executables, roots
from kernelcache._inputs.kinds import FILE, HOST, LINKED, PROGRAM, VARIABLE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import flags, headers
from kernelcache._model.patterns import pattern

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
_HOST_COMPILER = pattern(r"(?:-ccbin|--compiler-bindir)[=\s]+(\S+)")
_OUTPUT = pattern(r"(?:^|\s)(?:-o|--output-file|-MF)[=\s]*([^\s<]\S*)")
# Where linkers look by themselves, below the folder above a compiler's own.
_LIBRARY_FOLDERS = ("local/lib", "lib/*-linux-gnu", "lib64", "lib", "*/sysroot/usr/lib*")
_BINARY = pattern(r"\.(a|o|so|cubin|bc|fatbin)(\.\d+)*$")


def add_run(
    manifest: Manifest,
    compilers: Sequence[str],
    arguments: Sequence[str],
    cwd: str,
    variables: Mapping[str, str],
) -> headers.Search:
    """`compilers` are paths. The result takes any source that is in no file."""
    kinds = {found[1] for path in compilers if (found := executables.C_COMPILER.search(path))}
    with_flags = [name for kind in kinds for name in _VARIABLES.get(kind, ())]
    for name in (*_OF_ALL, *with_flags) if compilers else ():
        manifest.add(VARIABLE, name)
    quoted = map(flags.quoted, arguments)
    text = "\n".join([*quoted, *(variables.get(name, "") for name in with_flags)])
    for path in _OUTPUT.findall(text):
        manifest.outputs.expect(os.path.join(cwd, path))

    def listed(*names: str) -> list[str]:
        values = filter(None, map(variables.get, names))
        return [os.path.join(cwd, item) for value in values for item in value.split(os.pathsep)]

    named = flags.Flags(text, cwd)
    if "nvcc" in kinds:
        host = [*_HOST_COMPILER.findall(named.text), variables.get("NVCC_CCBIN") or "gcc"][0]
        manifest.add(PROGRAM, host)
        compilers = [*compilers, *executables.identify(host).compilers]
    if executables.FOR_THIS_HOST.search(named.text):
        manifest.add(HOST, "CPU", "CPU features")
        if kinds & _VARIABLES.keys():
            manifest.add(HOST, "GPU", "GPU model")
    homes = [os.path.dirname(os.path.dirname(path)) for path in compilers]
    homes += ["/usr"] if compilers else []
    _add_libraries(manifest, named, listed("LIBRARY_PATH"), homes)
    system = headers.system_folders(homes)
    search = headers.Search(manifest, named.folders + listed(*_HEADER_FOLDERS), system)
    first = [*named.headers, *headers.named_in_definitions(named.text)]
    search.add_includes(([(True, name) for name in first], False), cwd)
    given = [os.path.join(cwd, word) for word in arguments if not word.startswith("-")]
    for path in dict.fromkeys([*named.files, *filter(os.path.isfile, given)]):
        manifest.add(
            LINKED if ".so" in os.path.basename(path) else FILE,
            path,
            f"file {os.path.basename(path)}",
        )
        if not _BINARY.search(path):
            search.add_file(path)
        if implied := _IMPLIED.get(os.path.splitext(path)[1]):
            search.add_text(f"#include <{implied}>", cwd)
    return search


def _add_libraries(
    manifest: Manifest, named: flags.Flags, from_variable: list[str], homes: list[str]
) -> None:
    if not named.libraries:
        return
    patterns = (f"{glob.escape(home)}/{inner}" for home in homes for inner in _LIBRARY_FOLDERS)
    system = [folder for pattern in patterns for folder in sorted(glob.glob(pattern))]
    given = [*named.library_folders, *from_variable]
    for folder in dict.fromkeys([*given, *system]):
        is_toolchains = folder in system or os.path.exists(f"{folder}/libcudart_static.a")
        for name in named.libraries:
            if folder in given or os.path.exists(f"{folder}/{name}"):
                label = (TOOLCHAIN_FILE if is_toolchains else "file ") + name
                manifest.add(LINKED, f"{folder}/{name}", label)


def add_reported(manifest: Manifest, paths: Iterable[str], places: Iterable[str]) -> None:
    """Adds the headers that a compiler says it read, where no search has found them."""
    listed = [one for one in manifest.inputs.values() if one.kind == FILE and one.state]
    spelled = {os.path.normpath(one.subject) for one in listed}
    paths = [path for path in paths if os.path.normpath(path) not in spelled]
    known = {files.signature(one.subject) for one in listed} if paths else set()
    folders = {place: os.path.realpath(place) for place in places if place.endswith("/.")}
    toolchain = {os.path.realpath(folder) for folder in {
        os.path.dirname(one.subject) for one in listed if one.label.startswith(TOOLCHAIN_FILE)
    }}  # fmt: skip
    for path in paths:
        if files.signature(path) not in known:
            folder, name = os.path.split(path)
            real = f"{os.path.realpath(folder)}/{name}"
            place = next(iter(roots.holding(real, folders)), "")
            is_toolchains = any(roots.holds(above, real) for above in toolchain)
            label = (TOOLCHAIN_FILE if is_toolchains else "file ") + name
            manifest.add(FILE, place + real[len(folders[place]) :] if place else path, label)
