"""The program kernelcache-nvcc, which stands in for nvcc.

It caches the compile of one source with -c, -cubin or -ptx. It becomes nvcc for anything else.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from kernelcache._adapters.native import answers, host_code
from kernelcache.adapter import (
    Artifact,
    Compile,
    CompileForbidden,
    Inputs,
    Output,
    cached,
    real_nvcc,
    settings,
    write_file,
)

NAME = "nvcc"
_MODES = {"-c": ".o", "--compile": ".o", "-cubin": ".cubin", "--cubin": ".cubin"}
_MODES |= {"-ptx": ".ptx", "--ptx": ".ptx"}
_OUTPUTS = {"-o": "output", "--output-file": "output", "-MF": "depfile"}
_OUTPUTS |= {"--dependency-output": "depfile"}
_WITH_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_WITH_DEPFILE = re.compile(r"-MM?D|--generate-(nonsystem-)?dependencies-with-compile")
_SOURCE = re.compile(r"[^-].*\.(cu|c|cc|cpp|cxx|ptx)", re.DOTALL)
_BEFORE_NO_SOURCE = ("-include", "--pre-include", "-MT", "--dependency-target-name", "-D")
# Other phases, and options that print what nvcc does or that write more files.
_NOT_CACHED = re.compile(
    r"--?(E|preprocess|MM?|generate-(nonsystem-)?dependencies|cuda|fatbin|optix-ir|ltoir|lib|run"
    r"|d[cw]|device-[cw]|dlink|device-link|link|v|verbose|dryrun|V|version|h|help|list-gpu-\w+"
    r"|keep[\w-]*|save-temps|clean[\w-]*|odir|output-directory|objtemp|objdir-as-tempdir|time"
    r"|optf|options-file|fdevice-time-trace)(=.*)?"
    r"|.*(-save-temps|-fprofile|coverage|-gsplit-dwarf|-fdump-|-fstack-usage|[=,]-M).*|@.*"
)
_RELOCATABLE = re.compile(r"-rdc|--relocatable-device-code")
_STREAMS = ("stdout", "stderr")


class _Request(NamedTuple):
    source: str
    output: str
    depfile: str
    # All but the options that name the two outputs.
    arguments: list[str]


class _NvccFailed(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"nvcc ended with status {status}")
        self.status = status


def _parse(words: Sequence[str]) -> _Request | None:
    """None for what is not cached."""
    named, rest, remaining = {}, [], iter(words)
    for word in remaining:
        option, equals, value = word.partition("=")
        if option in _OUTPUTS:
            named[_OUTPUTS[option]] = value if equals else next(remaining, "")
        else:
            rest.append(word)
    pairs = list(zip(["", *rest], rest, strict=False))
    # What follows -Xptxas is ptxas's, as in -Xptxas -v.
    own = [word for before, word in pairs if before not in ("-Xptxas", "--ptxas-options")]
    modes = {_MODES[word] for word in own if word in _MODES}
    sources = [w for before, w in pairs if _SOURCE.fullmatch(w) and before not in _BEFORE_NO_SOURCE]
    hidden = [word for before, word in pairs if before in ("-Xcompiler", "--compiler-options")]
    hidden += " ".join(os.environ.get(name, "") for name in _WITH_FLAGS).split()
    if (
        (len(modes), len(sources)) != (1, 1)
        or not os.path.isfile(sources[0])
        or any(map(_NOT_CACHED.fullmatch, (*own, *hidden)))
        or any(map(_WITH_DEPFILE.fullmatch, hidden))
    ):
        return None
    stem = os.path.splitext(os.path.basename(sources[0]))[0]
    output, depfile = named.get("output", stem + modes.pop()), named.get("depfile", "")
    if any(map(_WITH_DEPFILE.fullmatch, own)):
        depfile = depfile or f"{os.path.splitext(output)[0]}.d"
    elif depfile:
        return None
    is_special = any(p == "-" or p.startswith(("/dev/", "/proc/")) for p in (output, depfile))
    is_special &= not output.startswith("/dev/shm/")
    return None if is_special or not output else _Request(sources[0], output, depfile, rest)


class _Run(Compile[None]):
    dsl = NAME

    def __init__(self, nvcc: str, words: list[str], request: _Request) -> None:
        self._nvcc, self._words, self._request = nvcc, words, request
        self.op = os.path.basename(request.source)

    def key(self, inputs: Inputs) -> None:
        source, words = self._request.source, [self._nvcc, *self._request.arguments]
        inputs.command(words, sources=[source])
        if {"-c", "--compile"} & {*words}:
            host_code.add_host(inputs)
        if any(map(_RELOCATABLE.match, words)):  # nvcc makes symbols unique by the source's path
            inputs.value("path", os.path.abspath(source))
        self._key = inputs

    def _paths(self) -> list[str]:
        """Those that nvcc's messages and depfile may hold."""
        return [self._request.output, *host_code.folders_of(self._key)]

    def build(self, out: Output, inputs: Inputs) -> None:
        with inputs.running(self._key if out.is_wanted else Inputs()) as reported:
            ran = subprocess.run([self._nvcc, *self._words], capture_output=True, close_fds=False)
            if self._request.depfile and not ran.returncode:
                reported.depfiles.append(self._request.depfile)
        for name in _STREAMS:
            _print(name, getattr(ran, name))
            out.add(name, getattr(ran, name))
        if ran.returncode:
            raise _NvccFailed(ran.returncode)
        try:
            if out.is_wanted:
                self._hand_over(out)
        except OSError as error:
            out.discard(f"its output cannot be read ({error})")

    def _hand_over(self, out: Output) -> None:
        for name in ("output", "depfile"):
            if path := getattr(self._request, name):
                with open(path, "rb") as file:
                    out.add(name, file.read())
        out.meta["paths"] = self._paths()

    def load(self, artifact: Artifact) -> None:
        moved = dict(zip(artifact.meta["paths"], self._paths(), strict=True))
        _write(self._request.output, artifact["output"])
        if self._request.depfile:
            rules = host_code.with_paths(artifact["depfile"], moved, space="\\ ")
            _write(self._request.depfile, rules)
        for name in _STREAMS:
            _print(name, host_code.with_paths(artifact[name], moved))


def _write(path: str, data: bytes) -> None:
    write_file(os.path.realpath(path), data)
    os.utime(path)  # for make and ninja, even if it had this content


def _print(stream: str, data: bytes) -> None:
    getattr(sys, stream).buffer.write(data)
    getattr(sys, stream).flush()


def _become(nvcc: str, words: list[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(nvcc, [nvcc, *words])


def _print_version(nvcc: str) -> None:
    """DeepGEMM asks before any compile, so a host without nvcc needs the recorded answer."""
    asked: list[str] = []

    def ask() -> str:
        ran = subprocess.run([nvcc, "--version"], stdout=subprocess.PIPE, text=True)
        print(ran.stdout, end="", flush=True)
        if ran.returncode:
            raise _NvccFailed(ran.returncode)
        asked.append(ran.stdout)
        return ran.stdout

    version = answers.of_program(NAME, "nvcc --version", nvcc, ask)
    if not asked:
        if shutil.which(nvcc):
            _become(nvcc, ["--version"])
        print(version, end="")


def run(nvcc: str, words: list[str]) -> None:
    is_on = NAME in settings().adapters and not settings().disable
    if is_on and words == ["--version"]:
        _print_version(nvcc)
    elif is_on and (request := _parse(words)):
        cached(_Run(nvcc, words, request))
    else:
        _become(nvcc, words)


def main() -> None:
    words = sys.argv[1:]
    is_launcher = bool(words) and re.fullmatch(r"(.*/)?nvcc", words[0])
    nvcc = words.pop(0) if is_launcher else real_nvcc()
    try:
        run(nvcc, words)
    except _NvccFailed as failure:
        sys.exit(failure.status if failure.status > 0 else 128 - failure.status)
    except CompileForbidden as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (FileNotFoundError, PermissionError) as error:
        remedy = "Set CUDA_HOME, or put nvcc on PATH."
        print(f"kernelcache: cannot run {nvcc}: {error.strerror}. {remedy}", file=sys.stderr)
        sys.exit(127)
