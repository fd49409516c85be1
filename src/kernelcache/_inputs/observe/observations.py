"""Decides which running compile an action belongs to, from the stack of the thread that acts."""

from __future__ import annotations

import contextlib
import os
import posix
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.files import packages, roots
from kernelcache._inputs.kinds import EXISTS, FOLDER, ORDER, PLACE
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.errors import cause

_T = TypeVar("_T")
# What these open is code, which a scan counts.
IMPORTERS = ("importlib._bootstrap", "_frozen_importlib", "zipimport")
# What these read serves only themselves.
_SELF_CONTAINED = {
    *("tempfile", "logging", "warnings", "traceback", "sysconfig", "gettext", "locale", "site"),
    *("platform", "uuid", "getpass", "ctypes.util", "_pytest", "os.makedirs", "shutil.rmtree"),
    *("pathlib.mkdir", "posixpath.expanduser"),
}
# These ask for things that another kind of input stands for.
ELSEWHERE = {"importlib.metadata", "subprocess", "asyncio", "multiprocessing.util"}
# Only these parts of torch and JAX read files for their caller.
_LOADERS = ("torch.serialization", "torch._ops", "torch.jit", "torch.utils.cpp_extension")

_POLLED = (EXISTS, FOLDER, ORDER)
_ADAPTERS = "kernelcache._adapters."
# Our functions that stand in for a library's, and work for their caller as it would.
_STAND_INS = ("_execute_child", "started")

# What memoised code has read so far, since a later call may get its answer with no read. The key
# is a function's code, which gets what is read while it runs, or else stands for a whole block.
memo_reads: dict[Hashable, Manifest] = {}


class ScannedCode(Protocol):
    """What a scan has found out about the code that is observed."""

    @property
    def strings(self) -> set[str]: ...

    @property
    def names(self) -> Collection[str]: ...

    @property
    def codes(self) -> Collection[CodeType]: ...

    @property
    def modules(self) -> set[str]: ...

    @property
    def recipes(self) -> Collection[Any]:
        """The cached functions that it calls."""

    @property
    def by_file(self) -> bool:
        """Whether it is a cached function, and not code that a compiler calls."""

    @property
    def has_queue(self) -> bool: ...

    @property
    def has_pool(self) -> bool: ...

    def may_run(self, frame: FrameType, evaluated: list[CodeType]) -> bool: ...


class Observation:
    """With a `scan`, only the code that it found is observed: a signal handler is no input.

    What a compiler package reads is in its adapter's key, so it does not count. The programs
    that it starts count `with_compilers`. With `only_programs`, nothing but programs counts.
    """

    def __init__(
        self,
        manifest: Manifest,
        scan: ScannedCode | None = None,
        *,
        words: Collection[str] = (),
        memos: Collection[Hashable] = (),
        only_programs: bool = False,
        with_compilers: bool = False,
    ) -> None:
        self.manifest, self.scan, self.memos = manifest, scan, memos
        self.only_programs, self.with_compilers = only_programs, with_compilers or only_programs
        # The strings in its code and arguments.
        self.words = {*words, *(scan.strings if scan else ())}
        self.cwd, self._earlier_threads = environment.working_folder(), set(sys._current_frames())
        # The descriptors that were open before, each with its file's inode.
        numbers = map(int, files.names_in("/proc/self/fd"))
        self.earlier_descriptors = {n: inode for n in numbers if (inode := inode_of(n))}
        self._starts: set[str] = set()
        # The module and the name of each class or function, and the code of each string.
        self.unpickled: list[tuple[str, str]] = []
        self.evaluated: list[CodeType] = []
        # Each place that went through all variables, and each copy of them that a program got.
        self.environment_loops: list[tuple[int, int]] = []
        self.environment_copies = 0
        self.variables_before = environment.snapshot()
        # The variables that it has set, each with its value before.
        self.assigned: dict[str, str | None] = {}
        self.has_run_programs = False
        # Checks for when the compile has ended.
        self.at_end: list[Callable[[], None]] = []
        # In a child process: sends what was noted to the process that compiles.
        self.send: Callable[[Manifest], None] | None = None

    def covers(self, frame: FrameType | None, *, is_own_thread: bool) -> bool:
        """`frame` is the code that acts, or None where a library's function was called directly."""
        if not is_own_thread and self.scan is not None and self.scan.has_queue:
            return True
        if frame is None or self.scan is None:
            is_new = threading.get_ident() not in self._earlier_threads
            return is_own_thread or is_new or (self.scan is not None and self.scan.has_pool)
        return self.scan.may_run(frame, self.evaluated)

    @contextlib.contextmanager
    def noting(self) -> Iterator[Manifest]:
        """Yields a manifest for one action. A fault in the block costs a miss, and not the job."""
        found = Manifest()
        found.outputs = self.manifest.outputs
        found.unknown_programs = self.manifest.unknown_programs
        known_before = len(found.unknown_programs)
        try:
            yield found
        except Exception as error:
            found.untracked.append(f"observing it raised {cause(error)}")
        # Code that waits for a file looks again and again, and goes on with what it saw last.
        again = {name: one for name, one in found.inputs.items() if name[0] in _POLLED}
        self.manifest.include(found)  # which leaves out the outputs that a child has looked at
        self.manifest.inputs.update({n: again[n] for n in again if n in self.manifest.inputs})
        if self.send is not None:
            self.send(found)
        has_news = found.inputs or found.untracked or len(found.unknown_programs) > known_before
        for memo in self._memos_at_work() if has_news else ():
            earlier = memo_reads.setdefault(memo, Manifest())
            # The first state of a file stays, since the memo may still hold what it said then.
            for name, one in found.inputs.items():
                earlier.inputs.setdefault(name, one)
            earlier.inputs.update(again)
            earlier.untracked += [why for why in found.untracked if why not in earlier.untracked]
            earlier.unknown_programs += found.unknown_programs[known_before:]
            earlier.modules |= self.manifest.modules

    def _memos_at_work(self) -> Collection[Hashable]:
        if here.get() is not self:  # another thread may work for any of them
            return self.memos
        frame: FrameType | None = sys._getframe()
        running = [memo for memo in self.memos if not isinstance(memo, CodeType | None)]
        while frame is not None and self.memos:
            running += [frame.f_code] if frame.f_code in self.memos else []
            frame = frame.f_back
        return running

    def is_above_the_code(self, path: str) -> bool:
        """Whether the folder holds the project or its packages. Links there differ among hosts."""
        if not self._starts:
            folders = [self.cwd, os.path.expanduser("~"), sys.prefix, *map(str, sys.path)]
            self._starts = {*map(os.path.abspath, folders), *map(os.path.realpath, folders)}
        return any(roots.holds(os.path.abspath(path), start) for start in self._starts)

    def tie_to_folders_in(self, text: str | bytes | None, found: Manifest) -> None:
        """For what a program has printed or may compute with. None stands for any text.

        A cached function's result then holds only while those of the project's folders stay.
        """
        if self.scan is None or not self.scan.by_file:
            return
        for root, folder in roots.of_project(self.scan.modules).items():
            is_reached = not root.endswith(" __main__") or "__main__" in self.scan.modules
            if is_reached if text is None else os.fsencode(folder) in os.fsencode(text):
                found.add(PLACE, root, "the place of the project")

    def tie_to_folders_in_output(self, path: str, found: Manifest) -> None:
        is_wanted = self.has_run_programs and self.scan and self.scan.by_file
        if is_wanted and self.manifest.outputs.holds(path) and os.path.isfile(path):
            with open(path, "rb") as file:
                self.tie_to_folders_in(file.read(), found)

    def path(self, path: object) -> str:
        """As a manifest lists it. A relative path counts from where the compile began."""
        text = os.fsdecode(path or ".")  # type: ignore[arg-type]
        now = environment.working_folder()
        return text if now == self.cwd else os.path.join(now, text)


def inode_of(descriptor: int) -> int | None:
    try:
        return posix.fstat(descriptor).st_ino
    except OSError:
        return None


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    # In a class, the dict may hold a staticmethod, which must be put back as one.
    earlier = vars(owner).get(name) or getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:  # or someone has wrapped ours, and needs it to stay
            setattr(owner, name, earlier)


here: ContextVar[Observation | None] = ContextVar("observation", default=None)
active: list[Observation] = []


def candidates() -> list[Observation]:
    """This thread's own, or else all that it may be working for."""
    own = here.get()
    return [own] if own in active else list(active)


def call(function: Callable[[], _T]) -> _T:
    """Calls observed code. What kernelcache reads in any other frame of its own is ignored."""
    return function()


class Action(NamedTuple):
    observations: list[Observation]
    # The code that acts, and the library functions through which it does, as "os" and "os.walk".
    frame: FrameType | None
    through: dict[str, FrameType]


def action(frame: FrameType | None, *, is_program: bool = False) -> Action:
    """What `frame` is doing, and for whom."""
    through: dict[str, FrameType] = {}
    owner = None
    while frame is not None and frame.f_code is not call.__code__:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        is_import = module.startswith(IMPORTERS) and not name.endswith("get_data")
        own = here.get()
        if is_program and module.startswith(_ADAPTERS) and own in active and own.only_programs:
            return Action([own], None, through)  # the adapter has had a library start it
        if is_import or (module.startswith("kernelcache.") and name not in _STAND_INS):
            return Action([], None, {})
        if "__jinja_template__" in frame.f_globals:  # it may have been compiled before the call
            module = "jinja2"
        if (owner := packages.opaque(module)) is None or owner in packages.COMPILERS:
            break
        top = module.partition(".")[0]
        through |= dict.fromkeys((module, top, f"{top}.{name}"), frame)
        frame = frame.f_back
    else:
        frame, owner = None, None
    is_framework = "jax" in through or ("torch" in through and through.keys().isdisjoint(_LOADERS))
    if is_framework or not through.keys().isdisjoint(_SELF_CONTAINED):
        return Action([], None, {})
    wanted = [
        observation
        for observation in candidates()
        if (is_program or not observation.only_programs)
        and (owner is None or (is_program and observation.with_compilers))
        and observation.covers(None if owner else frame, is_own_thread=here.get() is observation)
    ]
    return Action(wanted, frame, through)
