"""Whether each adapter fits the installed library.

Each library is imported in a process of its own, so that a broken one cannot crash the doctor.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kernelcache._cli import output
from kernelcache._host import releases, signatures
from kernelcache._host.adapters import table
from kernelcache._host.memory_file import memory_file
from kernelcache._host.settings.config import configure, origins, settings
from kernelcache._inputs.files import executables
from kernelcache._model.errors import Unsupported, cause
from kernelcache._reports.health.checks import FAULT, OK, WARNING, Finding

# torch takes a minute to import from a cold network file system.
_TIMEOUT = 300
_ABSENT, _BROKEN, _UNSUPPORTED, _FITS = "absent", "broken", "unsupported", "fits"
_UNTESTED = "untested"
_ANSWER = "\nkernelcache-fit "
# A folder named like a library in the working directory must not be taken for it.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as fit; fit.answer()"


def adapters() -> Iterator[Finding]:
    known = table(search=True)
    configure()  # so that the settings know of other packages' adapters
    wanted = settings().adapters
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        asked = [
            (name, pool.submit(_examine, name, module))
            for name in known
            for module in known[name].after
            if name in wanted
        ]
        found = [(name, job.result()) for name, job in output.progress(asked, "Importing DSLs")]
    yield _python()
    for name in known:
        nothing = "not installed" if name in wanted else f"left out by {origins()['adapters']}"
        own = [finding for adapter, finding in found if adapter == name and finding]
        own += [_stand_in()] if name == "nvcc" and name in wanted else []
        if name in wanted and (programs := known[name].programs):
            own.append(Finding(name, OK, f"hooks {', '.join(programs)} when a job starts it"))
        own += [Finding(name, OK, "fits")] if known[name].at_start and name in wanted else []
        yield from own or [Finding(name, OK, nothing)]


def _python() -> Finding:
    if found := releases.untested("scan"):
        return _untested("scan", " ".join(found), "whatever depends on Python code is not cached")
    return Finding("scan", OK, f"Python {releases.version_of('python')} is a tested release")


def _untested(name: str, why: str, effect: str, status: str = FAULT) -> Finding:
    way_out = "Install a tested release, or upgrade kernelcache."
    if settings().untested:
        return Finding(name, WARNING, f"{why}, and KERNELCACHE_UNTESTED is on", way_out)
    return Finding(name, status, f"{why}, so {effect}", f"{way_out} {releases.WAY_OUT}")


def _stand_in() -> Finding:
    ours, real = executables.stand_in(), executables.real_nvcc()
    if ours is None:
        return Finding(
            "nvcc", OK, f"{executables.STAND_IN} is not installed, so DeepGEMM is not cached"
        )
    absent = "" if shutil.which(real) else ", which is absent"
    return Finding("nvcc", OK, f"{ours} stands in for {real}{absent}")


def _package_of(module: str) -> str:
    """Several of NVIDIA's projects share the namespace `cuda`."""
    return ".".join(module.split(".")[: 2 if module.startswith("cuda.") else 1])


def _examine(name: str, module: str) -> Finding | None:
    package = _package_of(module)
    if not all(map(importlib.util.find_spec, (module.partition(".")[0], *table()[name].needs))):
        return None
    verdict, version, why = _ask(name, module)
    library = f"{package} {version}".strip()
    if verdict == _UNTESTED and name == "dynamo":
        return Finding(name, OK, f"{library}: Dynamo traces in every process")
    if verdict == _UNTESTED:
        status = WARNING if "._vendor." in module else FAULT
        return _untested(name, why, "its compiles are not cached", status)
    if "._vendor." in module:
        return _of_copy(name, f"the copy in {library}", verdict, why)
    if verdict == _FITS:
        return Finding(name, OK, f"{library}: the adapter fits")
    if verdict == _UNSUPPORTED:
        detail = f"{library}: the adapter does not fit ({why}), so its kernels are not cached"
        remedy = f"Upgrade kernelcache, or install another {_project(package)}."
        return Finding(name, FAULT, detail, remedy)
    if verdict == _BROKEN:
        remedy = f"If your jobs use it, repair {_project(package)}. The adapter can stay on."
        return Finding(name, FAULT, f"`import {module}` fails: {why}", remedy)
    return None


def _of_copy(name: str, copy: str, verdict: str, why: str) -> Finding | None:
    """Nobody has chosen to install a library's copy of another, so it is never a fault."""
    if verdict == _UNSUPPORTED:
        detail = f"{copy}: the adapter does not fit ({why}), so that copy's kernels are not cached"
        return Finding(name, WARNING, detail, "Upgrade kernelcache if your jobs use that copy.")
    if verdict == _BROKEN:
        return Finding(name, OK, f"{copy} does not import ({why}), so it has nothing to cache")
    return Finding(name, OK, f"{copy}: the adapter fits") if verdict == _FITS else None


def _project(package: str) -> str:
    """Its name for pip. `cutlass` and `quack` are the names of other projects there."""
    return min(importlib.metadata.packages_distributions().get(package) or [package], key=len)


def _ask(name: str, module: str) -> list[str]:
    """The verdict, the library's version and the reason."""
    try:
        # A file, since a process that the library leaves running would hold a pipe open.
        with open(memory_file(), "w+", errors="replace") as said:
            status = subprocess.run(
                [sys.executable, "-c", _PROGRAM, name, module, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=subprocess.DEVNULL,
                # The check must see the library as it is, without our hooks.
                env={**os.environ, "KERNELCACHE_ADAPTERS": "none"},
                timeout=_TIMEOUT,
            ).returncode
            said.seek(0)
            _, answered, text = said.read().rpartition(_ANSWER)
    except subprocess.TimeoutExpired:
        return [_BROKEN, "", f"it took more than {_TIMEOUT} s"]
    if answered:
        return list(json.loads(text.partition("\n")[0]))
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return [_BROKEN, "", f"it ends the process ({how})"]


def answer() -> None:
    """In the process that `_ask` starts."""
    reply = os.dup(1)  # a library may redirect stdout
    os.write(reply, f"{_ANSWER}{json.dumps(_verdict(*sys.argv[1:3]))}\n".encode())
    os._exit(0)  # a library's threads may never end


def _verdict(name: str, module: str) -> tuple[str, str, str]:
    try:
        imported = importlib.import_module(module)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        is_absent = f"{module}.".startswith(f"{missing}.")
        return _ABSENT if is_absent else _BROKEN, "", cause(error)
    version = _version(_package_of(module))
    try:
        _import_hooked(name)
        untested = releases.untested(name, module)
        if not untested or settings().untested:
            getattr(table()[name].load(), "check", id)(imported)
    except Exception as error:
        return _UNSUPPORTED, version, str(error) if isinstance(error, Unsupported) else cause(error)
    return (_UNTESTED, version, " ".join(untested)) if untested else (_FITS, version, "")


def _import_hooked(name: str) -> None:
    """A job compares each module of a vendor's build when it imports it. We compare all now."""
    table(search=True)
    for package, listed in releases.tested_by(name).items():
        version = releases.version_of(package) if package in sys.modules else ""
        release = releases.release_of(version, listed)
        if release and not releases.is_makers_build(version, release):
            for place in signatures.places(name, package, release):
                with contextlib.suppress(ImportError):  # the adapter's own check will miss it
                    importlib.import_module(place.partition(":")[0])


def _version(package: str) -> str:
    inner = [name for name in releases.PROJECTS if name.startswith(f"{package}.")]
    return releases.version_of(next(filter(sys.modules.get, inner), package))
