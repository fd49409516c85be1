"""What a program that a compile starts will read, as far as its command line tells."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.absent import TOOLCHAIN_FILE
from kernelcache._inputs.files import executables
from kernelcache._inputs.kinds import EXISTS, FILE, FOLDER, HOST, PROGRAM, VARIABLE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import compilers, headers, shell

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_PYTHON = re.compile(r"python[\d.]*t?")
# These run the command that follows their own arguments.
_RUNNERS = {"env", "timeout", "nice", "nohup", "time", "stdbuf", "setsid", "taskset", "ionice"}
_RUNNERS |= {"flock", "numactl", *executables.LAUNCHERS}
# These read no file, whatever their arguments look like.
_READ_NOTHING = {
    *("echo", "printf", "true", "false", "sleep", "expr", "seq", "dirname", "basename", "pwd"),
    *("readlink", "realpath", "mkdir", "rm", "rmdir", "touch", "chmod", "mktemp", "uname", "tr"),
}
# These read only the files that their arguments name.
_READ_NAMED = {
    *(
        "cat",
        "cp",
        "mv",
        "ln",
        "install",
        "tee",
        "head",
        "tail",
        "cut",
        "sort",
        "uniq",
        "wc",
        "sed",
    ),
    *("awk", "mawk", "gawk", "grep", "ls", "cmp", "diff", "xxd", "od", "base64", "sha256sum"),
    *("md5sum", "gzip", "xz", "zstd", "test", "ar", "as", "strip", "objcopy", "objdump", "nm"),
    *("readelf", "ptxas", "fatbinary", "cuobjdump", "nvdisasm", "bin2c", "llc", "opt", "llvm-as"),
    *("llvm-dis", "llvm-link", "mlir-opt", "mlir-translate", "tileiras", "clang-format"),
}
_LINKERS = ("ld", "lld", "ld.lld", "ld.gold", "ld.bfd", "nvlink", "cpp")
_ASK_THE_GPU = ("nvidia-smi", "__nvcc_device_query", "rocminfo", "amdgpu-arch", "nvptx-arch")
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|cu|hip)")
_MAX_DEPTH, _MAX_FILES = 16, 2000


class Command:
    """Adds one command's inputs to a manifest, with those of the programs that it runs."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self._label, self._depth = manifest, "", 0
        self.starts_python = False
        # For each compiler that reads its source from the standard input: its search and folder.
        self.reading_input: list[tuple[headers.Search, str]] = []

    def add(self, words: list[str], cwd: str, env: Mapping[str, str], source: str = "") -> None:
        """`source` is the file that is its standard input."""
        label, name = (
            self._label,
            os.path.basename(words[0]).replace(shell.UNKNOWN, "") or "a program",
        )
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH or shell.UNKNOWN in words[0] or name == "eval":
                raise ValueError("it computes a command")
            if path := self._find(words[0], cwd, env):
                self._add_program(path, words[1:], cwd, env, source)
        except (ValueError, IndexError) as error:
            self.manifest.unknown_programs.append(
                f"{label.partition(' ')[2] or name} ({error})" if error.args else name
            )
        finally:
            self._label, self._depth = label, self._depth - 1

    def add_input(self, data: str | bytes) -> None:
        """What is written to the command's standard input."""
        while self.reading_input:
            search, cwd = self.reading_input.pop()
            search.add_text(data if isinstance(data, str) else bytes(data).decode("latin-1"), cwd)

    def _find(self, word: str, cwd: str, env: Mapping[str, str]) -> str | None:
        name, search = os.path.basename(word), env.get("PATH", os.defpath)
        subject = os.path.join(cwd, word) if "/" in word else word
        if "/" not in word and search != environment.snapshot().get("PATH", os.defpath):
            for folder in search.split(os.pathsep):  # a later process cannot repeat this search
                if shutil.which(subject := os.path.join(cwd, folder or ".", word)):
                    break
                self.manifest.add(EXISTS, subject)
        path = shutil.which(subject)
        # Hosts differ in the system's own tools, to no effect.
        is_common = name in {*_SHELLS, *_RUNNERS, *_READ_NOTHING, *_READ_NAMED} - {"ptxas", "as"}
        if is_common and path and os.path.dirname(path) in ("/bin", "/usr/bin"):
            return path
        if path != sys.executable:
            # A wrapper's tools go by its name in a reason.
            self._label = self._label or f"compiler {name}"
            self.manifest.add(PROGRAM, subject, self._label)
        return path

    def _add_program(
        self, path: str, given: list[str], cwd: str, env: Mapping[str, str], source: str
    ) -> None:
        name, manifest = os.path.basename(path), self.manifest
        is_compiler = executables.C_COMPILER.search(name) or name in _LINKERS
        if any(map(executables.FOR_THIS_HOST.search, given)):
            manifest.add(HOST, "CPU", "CPU features")
        if _PYTHON.fullmatch(name):  # it reports its own reads, unless it ignores PYTHONPATH
            options = itertools.takewhile(lambda word: word[:1] == "-" and word != "-c", given)
            if any(re.fullmatch(r"-\w*[IES]\w*", option) for option in options):
                raise ValueError
            self.starts_python = True
            manifest.add(VARIABLE, "PYTHONPATH")
        elif name in _SHELLS:
            self._add_shell(given, cwd, env)
        elif interpreter := _interpreter_of(path):
            is_opaque = is_compiler and "perl" in " ".join(interpreter)
            if is_compiler:
                self._add_compiler(path, given, cwd, env, source, is_wrapper=not is_opaque)
            if not is_opaque:
                self.add([*interpreter, os.path.abspath(path), *given], cwd, env, source)
        elif is_compiler or executables.C_COMPILER.search(os.path.realpath(path)):
            self._add_compiler(path, given, cwd, env, source, is_wrapper=False)
        elif name in _RUNNERS:
            self._add_runner(name, given, cwd, dict(env), source)
        elif name in _ASK_THE_GPU:
            manifest.add(HOST, "GPU", "GPU model")
        elif name not in _READ_NOTHING:
            self._add_named(name, given, cwd)
            if name not in _READ_NAMED:
                raise ValueError

    def _add_shell(self, given: list[str], cwd: str, env: Mapping[str, str]) -> None:
        options = list(
            itertools.takewhile(lambda word: word[:1] == "-" or word == "pipefail", given)
        )
        rest = given[len(options) :]
        if not rest or any(re.fullmatch(r"-\w*[li]\w*|--login", option) for option in options):
            raise ValueError("its commands come from elsewhere")
        if any(re.fullmatch(r"-\w*c\w*", option) for option in options):
            text, rest = rest[0], rest[1:] or ["sh"]
        else:
            path = os.path.join(cwd, rest[0])
            self.manifest.add(FILE, path, self._label)
            if not os.path.isfile(path):
                return
            with open(path, errors="replace") as file:
                text = file.read()
        shell.Script(self.manifest, self.add, rest, cwd, env).read(text)

    def _add_runner(
        self, name: str, given: list[str], cwd: str, env: dict[str, str], source: str
    ) -> None:
        for index, word in enumerate(given):
            if name == "env" and re.match(r"\w+=", word):
                env.update([word.partition("=")[::2]])
            elif name == "env" and given[index - 1] in ("-C", "--chdir"):
                cwd = os.path.join(cwd, word)
            elif name == "env" and word == "-S":
                continue
            elif "/" in word[1:] or shutil.which(word, path=env.get("PATH", os.defpath)):
                self.add(given[index:], cwd, env, source)
                return
        raise ValueError

    def _add_compiler(
        self,
        path: str,
        given: list[str],
        cwd: str,
        env: Mapping[str, str],
        source: str,
        *,
        is_wrapper: bool,
    ) -> None:
        manifest, found = self.manifest, executables.identify(os.path.abspath(path)).compilers
        if any(shell.UNKNOWN in word and word[:2] != "-D" for word in given):
            raise ValueError("it computes the compiler's flags")
        given = [word.replace(shell.UNKNOWN, "") for word in given]
        sources = [word for word in given if _SOURCE.fullmatch(word)]
        if self._depth > 1 and not all(os.path.exists(os.path.join(cwd, s)) for s in sources):
            raise ValueError("it makes the source that it compiles")
        search = compilers.add_run(manifest, found or [path], given, cwd, env)
        if "-" in given and not is_wrapper:
            if source:
                search.add_file(source)
            else:
                self.reading_input.append((search, cwd))
        stems = [os.path.splitext(os.path.basename(word))[0] for word in sources]
        for made in ("a.out", *(stem + end for stem in stems for end in (".o", ".cubin", ".ptx"))):
            if not any(word.startswith("-o") for word in given):
                manifest.outputs.expect(os.path.join(cwd, made))
        for home in {os.path.dirname(os.path.dirname(os.path.realpath(p))) for p in (*found, path)}:
            for name in files.names_in(f"{home}/nvvm/libdevice"):  # so that a reason can name it
                manifest.add(FILE, f"{home}/nvvm/libdevice/{name}", TOOLCHAIN_FILE + name)

    def _add_named(self, name: str, given: Sequence[str], cwd: str) -> None:
        words = [word.partition("=")[2] if word[:1] == "-" else word.lstrip("@") for word in given]
        paths = [os.path.join(cwd, word) if word else "" for word in words]
        outputs = {index for index, before in enumerate(given[:-1], 1) if before == "-o"}
        if given and name in ("cp", "mv", "ln", "install", "tee"):
            outputs.add(len(given) - 1)
        if name == "grep" or (name == "tee" and not {"-a", "--append"}.isdisjoint(given)):
            outputs.clear()
        for path in [path for index, path in enumerate(paths) if path and index not in outputs]:
            if shell.UNKNOWN in path:
                raise ValueError("it computes a path")
            if os.path.isdir(path):
                add_folder(self.manifest, path, _MAX_FILES)
            elif os.path.exists(path) or re.fullmatch(r"[\w/+@~ .-]*[/.][\w-]+", path):
                self.manifest.add(FILE, path)
        for index in outputs:
            self.manifest.outputs.expect(paths[index])
        if name == "ls" and not any(paths):
            self.manifest.add(FOLDER, cwd or ".")


def add_folder(manifest: Manifest, root: str, most: int | None = None) -> None:
    """All the files below it, and the listings that would show a new one."""
    for folder, inner, names in os.walk(root, followlinks=most is not None):
        inner[:] = [name for name in inner if name not in ("__pycache__", ".git")]
        manifest.add(FOLDER, folder)
        for name in names:
            manifest.add(FILE, os.path.join(folder, name))
        if most is not None and (most := most - len(names) - 1) < 0:
            raise ValueError(f"{root} has too many files")


def _interpreter_of(path: str) -> list[str]:
    """Empty for a binary. A shell runs any other file that has no #! line."""
    with open(path, "rb") as file:
        line = file.readline(256).decode(errors="replace")
    return [] if line.startswith("\x7fELF") else line[2:].split() if line[:2] == "#!" else ["sh"]
