"""What a program that a compile starts will read, as far as its command line tells.

Only the programs named here are understood. Any other is listed as unknown, and then nothing is
stored unless the user has declared what it reads.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.files import executables
from kernelcache._inputs.kinds import EXISTS, FILE, HOST, PROGRAM, VARIABLE, Origin
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import compilers, headers, scripts, tools
from kernelcache._model import pattern

_SHELLS = ("sh", "bash", "dash", "ash")
_SHELL_OPTION = pattern(r"-[ceuxvo]+|pipefail")
_PYTHON = pattern(r"python[\d.]*t?")
# These run the command that follows their own options and numbers.
_RUNNERS = {"env", "timeout", "nice", "nohup", "stdbuf", "setsid", "taskset", "ionice"}
_OF_A_RUNNER = pattern(r"-\w+|(?:0x[\da-f]+|[\d.,-]+[smhd]?)")
_LINKERS = ("ld", "ld.lld", "ld.gold", "ld.bfd")
_ASK_THE_GPU = ("nvidia-smi", "__nvcc_device_query", "rocminfo", "amdgpu-arch", "nvptx-arch")
# Hosts differ in the system's copies of these, to no effect.
_COMMON = {*_SHELLS, *_RUNNERS, *executables.LAUNCHERS, *tools.READ_NOTHING, *tools.OF_UNIX}
_COMMON |= tools.OF_TOOLCHAINS - {"ptxas"}
_SOURCE = pattern(r"[^-].*\.(c|cc|cpp|cxx|cu|hip)")
_WORD, _OUTPUT = pattern(r"[\w@%+,./-]+"), pattern(r"(?:>|\s-o\s|\btee\s)\s*\S+")
_MAX_DEPTH = 16


class CommandReader:
    """Adds one command's inputs to a manifest, with those of the programs that it runs.

    `place` spells a compiler's path so that its headers are found again after a move.
    """

    def __init__(self, manifest: Manifest, place: Callable[[str], str] = lambda path: path) -> None:
        self.manifest, self._place, self._label, self._depth = manifest, place, "", 0
        self.starts_python = self.has_launcher = False
        # The words and folders that a program may use as text, and not only to find a file.
        self.as_text: list[str] = []
        # Whether a program other than a compiler reads the standard input that it inherits.
        self.reads_input = False
        # For each compiler that reads its source from the standard input: its search and folder.
        self.reading_input: list[tuple[headers.HeaderSearch, str]] = []

    def add(self, words: list[str], cwd: str, env: Mapping[str, str], source: str = "") -> bool:
        """`source` is the file that is its standard input. False if there is no such program."""
        label, name = self._label, os.path.basename(words[0])
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                raise ValueError("its wrappers call each other")
            if not (path := self._find(words[0], cwd, env)):
                return False
            self._add_program(path, words[1:], cwd, env, source)
        except ValueError as error:
            self.manifest.unknown_programs.append(f"{name} ({error})" if error.args else name)
        finally:
            self._label, self._depth = label, self._depth - 1
        return True

    def add_input(self, data: str | bytes) -> None:
        """What is written to the command's standard input."""
        while self.reading_input:
            search, cwd = self.reading_input.pop()
            search.add_text(data if isinstance(data, str) else os.fsdecode(bytes(data)), cwd)

    def _find(self, word: str, cwd: str, env: Mapping[str, str]) -> str | None:
        name, search = os.path.basename(word), env.get("PATH", os.defpath)
        subject = os.path.join(cwd, word) if "/" in word else word
        if "/" not in word and search != environment.snapshot().get("PATH", os.defpath):
            for folder in search.split(os.pathsep):  # a later process cannot repeat this search
                if shutil.which(subject := os.path.join(cwd, folder or ".", word)):
                    break
                self.manifest.add(EXISTS, subject)
        path = shutil.which(subject)
        if name in _COMMON and path and os.path.dirname(path) in ("/bin", "/usr/bin"):
            return path
        if path != sys.executable:
            # A wrapper's tools go by its name in a reason.
            self._label = self._label or f"compiler {name}"
            self.manifest.add(PROGRAM, subject, self._label)
        return path

    def _add_program(
        self, path: str, given: list[str], cwd: str, env: Mapping[str, str], source: str
    ) -> None:
        name, real = os.path.basename(path), os.path.basename(os.path.realpath(path))
        is_compiler = executables.C_COMPILER.search(name) or executables.C_COMPILER.search(real)
        if any(map(executables.FOR_THIS_HOST.search, given)):
            self.manifest.add(HOST, "CPU", "CPU features")
        self.has_launcher |= real in executables.LAUNCHERS
        if real == executables.STAND_IN:
            is_launcher = bool(given) and os.path.basename(given[0]) == "nvcc"
            self.add(given if is_launcher else [executables.real_nvcc(), *given], cwd, env, source)
        elif _PYTHON.fullmatch(name):
            self._add_python(given)
            self.reads_input |= not source and given[:1] in ([], ["-"])
        elif name in _SHELLS:
            self._add_shell(name, given, cwd, env, source)
        elif name in _RUNNERS or name in executables.LAUNCHERS:
            self._add_runner(name, given, cwd, env, source)
        elif (interpreter := _interpreter_of(path)) and not (
            real in executables.LAUNCHERS or (name == "hipcc" and "perl" in " ".join(interpreter))
        ):
            self._add_script(path, interpreter, given, cwd, env, source)
        elif is_compiler or name in (*_LINKERS, "cpp", "nvlink"):
            self._add_compiler(path, given, cwd, env, source)
            self.as_text += compilers.used_as_text(name, given, cwd)
        elif name in _ASK_THE_GPU:
            self.manifest.add(HOST, "GPU", "GPU model")
        else:
            self.as_text += () if name in tools.ONLY_OPEN else given
            if name not in tools.READ_NOTHING:
                tools.add_run(self.manifest, name, given, cwd)
        self.reads_input |= not source and tools.reads_input(self.manifest, name, given, cwd)

    def _add_python(self, given: list[str]) -> None:
        """It reports its own reads, through a sitecustomize on its PYTHONPATH."""
        options = itertools.takewhile(lambda word: word[:1] == "-" and word != "-c", given)
        if any(re.fullmatch(r"-\w*[IES]\w*", option) for option in options):
            raise ValueError("it ignores PYTHONPATH")
        self.starts_python = True
        self.manifest.add(VARIABLE, "PYTHONPATH")

    def _add_runner(
        self, name: str, given: list[str], cwd: str, env: Mapping[str, str], source: str
    ) -> None:
        own = re.compile(r"(?s)\w+=.*") if name == "env" else _OF_A_RUNNER
        count = len(list(itertools.takewhile(own.fullmatch, given)))
        if count == len(given) or given[count].startswith("-"):
            raise ValueError("its options are not known")
        if name == "env":
            env = {**env, **dict(word.partition("=")[::2] for word in given[:count])}
        if not self.add(given[count:], cwd, env, source):
            raise ValueError(f"{given[count]} is not a program")

    def _add_script(
        self,
        path: str,
        interpreter: list[str],
        given: list[str],
        cwd: str,
        env: Mapping[str, str],
        source: str,
    ) -> None:
        shell = os.path.basename(interpreter[-1 if interpreter[0].endswith("/env") else 0])
        words = [os.path.abspath(path), *given]
        if shell in _SHELLS:  # its text is in the program's digest, wherever it lies
            self._add_lines(shell, _text_of(path), words, cwd, env, source)
        else:
            self.add([*interpreter, *words], cwd, env, source)

    def _add_shell(
        self, name: str, given: list[str], cwd: str, env: Mapping[str, str], source: str
    ) -> None:
        options = list(itertools.takewhile(_SHELL_OPTION.fullmatch, given))
        rest = given[len(options) :]
        if not rest or rest[0].startswith("-"):
            raise ValueError("its commands come from elsewhere")
        if any("c" in option for option in options):
            try:
                self._add_lines(name, rest[0], rest[1:] or [name], cwd, env, source)
            except ValueError:  # the files that it names still count, as an unknown program's do
                for word in _WORD.findall(_OUTPUT.sub(" ", rest[0])):
                    if os.path.isfile(path := os.path.join(cwd, word)):
                        self.manifest.add(FILE, path)
                raise
        elif self.manifest.add(FILE, path := os.path.join(cwd, rest[0])) or os.path.isfile(path):
            self._add_lines(name, _text_of(path), rest, cwd, env, source)

    def _add_lines(
        self,
        shell: str,
        text: str,
        arguments: list[str],
        cwd: str,
        env: Mapping[str, str],
        source: str,
    ) -> None:
        def value_of(name: str) -> str:
            if name == "PWD":
                return os.path.abspath(cwd)
            self.manifest.add(VARIABLE, name)
            return env.get(name, "")

        if shell == "bash" and (first := value_of("BASH_ENV")):
            self.manifest.add(FILE, first)
        for command in scripts.commands_in(text, arguments, value_of):
            if not (words := command.words[command.words[:1] == ["exec"] :]):
                raise ValueError("it redirects the shell's own streams")
            given = os.path.join(cwd, command.source) if command.source else source
            if command.source:
                self.manifest.add(FILE, given)
            for path in command.outputs:
                self.manifest.outputs.expect(os.path.join(cwd, path))
            variables = {**env, **command.variables}
            self.as_text += words if words[0] == "echo" else ()
            if not (_is_harmless_builtin(words) or self.add(words, cwd, variables, given)):
                raise ValueError(f"it uses the shell's {words[0]}")
            if command.words[0] in ("exec", "exit"):
                return

    def _add_compiler(
        self, path: str, given: list[str], cwd: str, env: Mapping[str, str], source: str
    ) -> None:
        manifest, found = self.manifest, executables.identify(os.path.abspath(path)).compilers
        sources = [word for word in given if _SOURCE.fullmatch(word)]
        if any(_is_to_come(manifest, os.path.join(cwd, name)) for name in sources):
            raise ValueError("the same script makes its source")
        placed = list(map(self._place, found or [path]))
        is_linker = os.path.basename(path) in _LINKERS
        search = compilers.add_run(manifest, placed, given, cwd, env, is_linker=is_linker)
        pairs = zip(["", *given], given, strict=False)
        reads_input = any(word == "-" and before != "-o" for before, word in pairs)
        if reads_input and source:
            search.add_file(source)
        elif reads_input:
            self.reading_input.append((search, cwd))
        stems = [os.path.splitext(os.path.basename(word))[0] for word in sources]
        for made in ("a.out", *(stem + end for stem in stems for end in (".o", ".cubin", ".ptx"))):
            if not any(word.startswith("-o") for word in given):
                manifest.outputs.expect(os.path.join(cwd, made))
        for home in {os.path.dirname(os.path.dirname(one)) for one in placed}:
            for name in files.names_in(folder := f"{home}/nvvm/libdevice"):  # for a reason to name
                manifest.add(FILE, f"{folder}/{name}", f"toolchain file {name}", Origin.TOOLCHAIN)


def _is_harmless_builtin(words: list[str]) -> bool:
    is_option = words[0] == "set" and all(map(_SHELL_OPTION.fullmatch, words[1:]))
    return is_option or words[0] in ("echo", "true", ":", "exit")


def _is_to_come(manifest: Manifest, path: str) -> bool:
    """Whether an earlier line of the script writes the file, so that its text is not known yet."""
    is_old = not manifest.outputs.holds(path) or not os.path.exists(path)
    return is_old and manifest.outputs.is_expected(path)


def _text_of(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _interpreter_of(path: str) -> list[str]:
    """Empty for a binary. A shell runs any other file that has no #! line."""
    with open(path, "rb") as file:
        line = os.fsdecode(file.readline(256))
    return [] if line.startswith("\x7fELF") else line[2:].split() if line[:2] == "#!" else ["sh"]
