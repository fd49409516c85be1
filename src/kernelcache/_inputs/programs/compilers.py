"""What one run of gcc, clang, nvcc, hipcc or NVRTC reads, given its flags."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from kernelcache._host import environment
from kernelcache._inputs import files, kinds
from kernelcache._inputs.files import executables, roots
from kernelcache._inputs.kinds import EXISTS, FILE, HOST, LINKED, PROGRAM, VARIABLE, Origin
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import archives, assembly, flags, headers, known_flags
from kernelcache._model import pattern

_HEADER_FOLDERS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_OF_ALL = ("LD_RUN_PATH", "SOURCE_DATE_EPOCH")
# These make a compiler run other tools, or change its flags in a language of their own.
_REFUSED = ("GCC_EXEC_PREFIX", "COMPILER_PATH", "CCC_OVERRIDE_OPTIONS")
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
_LINKER = pattern(r"-fuse-ld=([^\s,]+)")
_OUTPUT = pattern(r"(?:^|\s)(?:-o|--output-file|-MF)[=\s]*([^\s<]\S*)")
# Where linkers look by themselves, below the folder above a compiler's own.
_LIBRARY_FOLDERS = ("local/lib", "lib/*-linux-gnu", "lib64", "lib", "*/sysroot/usr/lib*")
_FOR_THIS_SYSTEM = f"/{os.uname().machine}-linux-gnu"
# No directive of PTX reads a file.
_NOT_ASSEMBLING = ("-E", "-ptx", "--ptx", "-cubin", "--cubin", "-fatbin", "--fatbin")
_NOT_LINKING = (*_NOT_ASSEMBLING, "-c", "--compile", "-S", "-dc", "--device-c")
# What a compiler links without being told to.
_IMPLIED_FILES = (
    *(f"lib{n}.{end}" for n in ("c", "m", "stdc++", "gcc", "gcc_s", "gomp") for end in ("so", "a")),
    *("libcudart_static.a", "libcudadevrt.a", "crti.o", "crtn.o", "crt1.o", "Scrt1.o"),
)
_SOURCE = pattern(r"\.(c|cc|cpp|cxx|cu|hip|ptx|[sS]|h|hpp|cuh|py)$")
_DEBUG_INFO = pattern(r"-g(?!0|en|pu|cc)[\w-]*|-G|-lineinfo|--(generate-line-info|(device-)?debug)")
_UNCOMPRESSED = ("-E", "-ptx", "--ptx", "-cubin", "--cubin")
_DEFINES = pattern(r"-D|--define-macro")
_BINARY = pattern(r"\.(a|o|so|cubin|bc|fatbin)(\.\d+)*$")


def add_run(
    manifest: Manifest,
    compilers: Sequence[str],
    arguments: Sequence[str],
    cwd: str,
    variables: Mapping[str, str],
    *,
    is_linker: bool = False,
) -> headers.HeaderSearch:
    """`compilers` are paths. The result takes any source that is in no file."""
    names = {found[1] for path in compilers if (found := executables.C_COMPILER.search(path))}
    with_flags = [variable for name in names for variable in _VARIABLES.get(name, ())]
    for variable in (*_OF_ALL, *_REFUSED, *with_flags) if compilers else ():
        manifest.add(VARIABLE, variable)
    added = [variables.get(variable, "") for variable in with_flags]
    text = "\n".join([*map(flags.quoted, arguments), *added])
    for path in _OUTPUT.findall(text):
        manifest.outputs.expect(os.path.join(cwd, path))
    named = flags.Flags(text, cwd)

    words = [*arguments, *named.from_files, *" ".join(added).split()]
    named.add_whole(words)
    program = os.path.basename(compilers[0]) if compilers else "a compiler"
    if unknown := known_flags.unknown(["-Wl," + ",".join(words)] if is_linker else words, cwd):
        manifest.unknown_programs.append(f"{program} (its flag {unknown} is not known)")
    for variable in filter(variables.get, _REFUSED):
        manifest.unknown_programs.append(f"{program} ({variable} is set)")

    if "nvcc" in names:
        host = [*_HOST_COMPILER.findall(named.text), variables.get("NVCC_CCBIN") or "gcc"][0]
        manifest.add(PROGRAM, host)
        compilers = [*compilers, *executables.identify(host).compilers]
    for linker in _LINKER.findall(named.text):
        manifest.add(PROGRAM, linker if "/" in linker else f"ld.{linker}")
    if executables.FOR_THIS_HOST.search(named.text):
        manifest.add(HOST, "CPU", "CPU features")
        if names & _VARIABLES.keys():
            manifest.add(HOST, "GPU", "GPU model")

    def listed(*variable_names: str) -> list[str]:
        each = (_folders_in(manifest, name, variables) for name in variable_names if compilers)
        return [os.path.join(cwd, folder) for folders in each for folder in folders]

    homes = [os.path.dirname(os.path.dirname(path)) for path in compilers]
    homes += ["/usr"] if compilers else []
    searched = [one + inner for one in listed("LIBRARY_PATH") for inner in ("", _FOR_THIS_SYSTEM)]
    for folder in searched:
        if manifest.add(EXISTS, f"{folder}/specs"):  # gcc takes flags from it
            manifest.unknown_programs.append(f"{program} (LIBRARY_PATH has a file named specs)")
    links = bool(compilers) and not known_flags.has_own(words, *_NOT_LINKING)
    _add_libraries(manifest, named, searched, homes, _IMPLIED_FILES if links else ())
    folders = named.folders + listed(*_HEADER_FOLDERS)
    system = headers.system_folders(homes)
    assembles = bool(compilers) and not known_flags.has_own(words, *_NOT_ASSEMBLING)
    in_assembly = assembly.Search(words, assembles=assembles)
    search = headers.HeaderSearch(manifest, folders, system, cwd, in_assembly)
    search.add_text(headers.as_source(named.headers, words), cwd)
    given = [os.path.join(cwd, word) for word in known_flags.operands(words)]
    for path in dict.fromkeys([*named.files, *filter(os.path.isfile, given)]):
        name = os.path.basename(path)
        manifest.add(LINKED if ".so" in name else FILE, path, f"file {name}")
        if not _SOURCE.search(path):
            _add_named_by_library(manifest, path)
        if not _BINARY.search(path):
            search.add_file(path)
        if implied := _IMPLIED.get(os.path.splitext(path)[1]):
            search.add_text(f"#include <{implied}>", cwd)
    return search


def used_as_text(program: str, arguments: Sequence[str], cwd: str) -> list[str]:
    """Those of its words, and its folder, that may end up in what it makes."""
    words = {part for word in arguments for part in re.split("[,= ]", word)}
    if any(map(_DEBUG_INFO.fullmatch, words)):
        return [*arguments, os.path.abspath(cwd)]
    has_markers = "-P" not in words and ("-E" in words or program == "cpp")
    # A fat binary is compressed, so a search does not find the path in an assertion's message.
    is_compressed = program.endswith(("nvcc", "hipcc")) and words.isdisjoint(_UNCOMPRESSED)
    if has_markers or is_compressed or not words.isdisjoint(("-M", "-MM", "-H", "-v")):
        return list(arguments)
    pairs = zip(["", *arguments], arguments, strict=False)
    return [word for before, word in pairs if _DEFINES.match(word) or _DEFINES.fullmatch(before)]


def _folders_in(manifest: Manifest, name: str, variables: Mapping[str, str]) -> list[str]:
    """Those that exist of the folders in a variable such as CPATH."""
    manifest.add(kinds.SEARCH_PATH, name, f"variable {name}")
    listed = kinds.search_path(variables.get(name))
    is_inherited = variables.get(name) == environment.snapshot().get(name)
    # The state of this process's own variable changes when one of its folders appears.
    return [
        one for one in listed if not (is_inherited and os.path.isabs(one)) or os.path.isdir(one)
    ]


def _add_libraries(
    manifest: Manifest,
    named: flags.Flags,
    from_variable: list[str],
    homes: list[str],
    implied: Sequence[str],
) -> None:
    given = [*named.library_folders, *from_variable]
    if not (named.libraries or (implied and given)):
        return
    patterns = (f"{glob.escape(home)}/{inner}" for home in homes for inner in _LIBRARY_FOLDERS)
    system = [folder for pattern in patterns for folder in sorted(glob.glob(pattern))]
    for folder in dict.fromkeys([*given, *system]):
        is_toolchains = folder in system or os.path.exists(f"{folder}/libcudart_static.a")
        for name in named.libraries:
            if folder in given or os.path.exists(f"{folder}/{name}"):
                origin = Origin.TOOLCHAIN if is_toolchains else ""
                manifest.add(LINKED, f"{folder}/{name}", headers.label(name, origin), origin)
                if not is_toolchains:  # whose scripts, such as libm.so, name its own libraries
                    _add_named_by_library(manifest, f"{folder}/{name}")
        for name in implied if folder not in system else ():
            manifest.add(LINKED, f"{folder}/{name}", f"toolchain file {name}", Origin.TOOLCHAIN)


def _add_named_by_library(manifest: Manifest, path: str) -> None:
    archives.add_members(manifest, path)
    if archives.is_linker_script(path):
        manifest.unknown_programs.append(f"a linker ({os.path.basename(path)} is a script)")


def add_reported(manifest: Manifest, paths: Iterable[str], places: Iterable[str]) -> None:
    """Adds the headers that a compiler says it read, where no search has found them."""
    listed = [one for one in manifest.inputs.values() if one.kind == FILE and one.state]
    spelled = {os.path.normpath(one.subject) for one in listed}
    paths = [path for path in paths if os.path.normpath(path) not in spelled]
    known = {files.signature(one.subject) for one in listed} if paths else set()
    folders = {place: os.path.realpath(place) for place in places if place.endswith("/.")}
    toolchain = {os.path.realpath(folder) for folder in {
        os.path.dirname(one.subject) for one in listed if one.origin == Origin.TOOLCHAIN
    }}  # fmt: skip
    for path in paths:
        if files.signature(path) not in known:
            folder, name = os.path.split(path)
            real = f"{os.path.realpath(folder)}/{name}"
            place = next(iter(roots.holding(real, folders)), "")
            origin = Origin.TOOLCHAIN if any(roots.holds(one, real) for one in toolchain) else ""
            subject = place + real[len(folders[place]) :] if place else path
            manifest.add(FILE, subject, headers.label(name, origin), origin)
