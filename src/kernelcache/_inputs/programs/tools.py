"""Unix and CUDA tools that read only the files that their arguments name."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from kernelcache._inputs import files
from kernelcache._inputs.kinds import FILE, FOLDER, TREE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import archives

# These read no file, whatever their arguments look like.
READ_NOTHING = {
    *("echo", "printf", "true", "false", "sleep", "expr", "seq", "dirname", "basename", "tr"),
    *("mkdir", "rm", "rmdir", "touch"),
}
# Each with the letters of its options that are known. Others read more: `grep -r`, `md5sum -c`.
OF_UNIX = {
    "cat": "nsu",
    "cp": "afnprRLv",
    "mv": "fnv",
    "tee": "a",
    "head": "cnq",
    "tail": "cnq",
    "cut": "bcdfs",
    "uniq": "cdu",
    "wc": "clmw",
    "grep": "EFchimnoqsvwx",
    "ls": "1aA",
    "cmp": "s",
    "diff": "qu",
    "xxd": "cgilnpr",
    "base64": "dw",
    "sha256sum": "b",
    "md5sum": "b",
    "gzip": "cdfkn",
    "xz": "cdfk",
    "zstd": "cdfkoq",
}
# What these make does not depend on how the path of a file is spelled.
ONLY_OPEN = {
    *("cat", "cp", "mv", "tee", "cut", "uniq", "base64", "gzip", "xz", "zstd", "mkdir", "rm"),
    *("rmdir", "touch", "strip", "ptxas"),
}
# These have hundreds of options, and one that reads a file names it.
OF_TOOLCHAINS = {
    *("ar", "strip", "objcopy", "objdump", "nm", "readelf", "ptxas", "fatbinary", "cuobjdump"),
    *("nvdisasm", "bin2c", "llc", "opt", "llvm-as", "llvm-dis", "llvm-link", "mlir-opt"),
    *("mlir-translate", "tileiras"),
}
_FILTERS = {*OF_UNIX, "tr", "llc", "opt", "llvm-as", "llvm-dis", "mlir-opt", "mlir-translate"}
_FILTERS -= {"cp", "mv", "ls"}
# Options that name a file of more options, a plugin, or a folder to search.
_INDIRECT = r"@.*|--?(optf|options-file|load.*|plugin.*|source|[LM])(=.*)?"
# Hashing a folder with more would cost a hit as much as a compile.
_MAX_FILES = 2000


def add_run(manifest: Manifest, name: str, given: Sequence[str], cwd: str) -> None:
    """Also for an unknown program, whose reads the user may declare. Then raises ValueError."""
    outputs = {index for index, before in enumerate(given[:-1], 1) if before == "-o"}
    if given and name in ("cp", "mv", "tee"):
        outputs.add(len(given) - 1)
    if name == "grep" or (name == "tee" and "-a" in given):
        outputs.clear()
    for index, word in enumerate(given):
        # A path may be part of a word, as in --image=profile=sm_90,file=a.cubin.
        parts = [] if index in outputs else dict.fromkeys([word, *re.split("[=,@]", word)])
        for part in parts:
            if part and not part.startswith("-"):
                add_path(manifest, path := os.path.join(cwd, part), lists=name == "ls")
                if os.path.exists(path):  # `cp`, `gzip` and `strip` pass a mode on
                    manifest.outputs.copied.add(path)
    for index in outputs:
        manifest.outputs.expect(os.path.join(cwd, given[index]))
    if name == "ls" and all(word.startswith("-") for word in given):
        manifest.add(FOLDER, cwd or ".")
    if name in OF_UNIX:
        known = rf"[^-].*|-[{OF_UNIX[name]}]*\d*|--|"
        unknown = [word for word in given if not re.fullmatch(known, word, re.DOTALL)]
    elif name in OF_TOOLCHAINS:
        unknown = [word for word in given if re.fullmatch(_INDIRECT, word)]
    else:
        raise ValueError
    if unknown:
        raise ValueError(f"its option {unknown[0]} is not known")


def reads_input(manifest: Manifest, name: str, given: Sequence[str], cwd: str) -> bool:
    """Most of these do unless they are given a file."""
    if name not in _FILTERS or "--version" in given:
        return False
    pairs = itertools.pairwise(["", *given])
    operands = [word for before, word in pairs if before != "-o" or name == "grep"]
    words = [word for word in operands if not word.startswith("-")][name == "grep" :]
    paths = [os.path.join(cwd, word) for word in words if name not in ("tee", "tr")]
    has_file = any((FILE, one) in manifest.inputs or os.path.exists(one) for one in paths)
    has_file = has_file or any(map(manifest.outputs.is_expected, paths))
    return "-" in given or not has_file


def add_path(manifest: Manifest, path: str, *, lists: bool = False) -> None:
    """For a word that may be a path. With `lists`, only a folder's names are read."""
    if lists and os.path.isdir(path):
        manifest.add(FOLDER, path)
    elif os.path.isdir(path):
        if any(itertools.islice(files.below(path), _MAX_FILES, None)):
            manifest.unknown_programs.append(f"a program on the large folder {path}")
        else:
            manifest.add(TREE, path, f"folder {os.path.basename(path)}")
    elif os.path.exists(path) or re.fullmatch(r"[\w/+~ .-]*[/.][\w-]+", path):
        manifest.add(FILE, path)
        archives.add_members(manifest, path)
