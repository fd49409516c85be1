"""Lets the tasks of one job write one bundle, and decides when entries may be dropped from it.

Tasks belong to one job if they overlap in time or share KERNELCACHE_JOB. Each adds its entries.
Unused ones are dropped only when no task is unfinished and none has failed. The tasks may be on
several hosts, so they meet in a folder beside the bundle, `.NAME.tasks`:

    lock        held by the task that is joining or writing
    running     each live task holds a shared lock on it
    state.json  a `_Job`
    former      the bundle before entries were dropped, in case a later task of the job fails

The last task deletes the folder, unless the job has a name and so may go on later.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple


@dataclasses.dataclass
class _Job:
    names: list[str] = dataclasses.field(default_factory=list)
    # A task that fails or is killed stays here.
    unfinished: list[str] = dataclasses.field(default_factory=list)
    used: list[str] = dataclasses.field(default_factory=list)


class Turn(NamedTuple):
    """What a task needs to know while it writes. Entries go by their names."""

    used_by_others: frozenset[str] = frozenset()
    may_drop: bool = False
    # A bundle with the entries that this job has dropped too early.
    former: Path | None = None


class BundleTask:
    """Joins the job that is writing `bundle`, or starts one. Raises OSError."""

    def __init__(self, bundle: str, job_name: str | None) -> None:
        self._bundle = Path(os.path.realpath(bundle))
        self._folder = self._bundle.with_name(f".{self._bundle.name}.tasks")
        self._former, self._id = self._folder / "former", os.urandom(8).hex()
        with self._locked():
            self._running = open(self._folder / "running", "a+b")  # noqa: SIM115
            job = self._read()
            if self._is_alone() and job_name not in job.names:
                job = _Job()
                self._former.unlink(missing_ok=True)
            fcntl.flock(self._running, fcntl.LOCK_SH)
            job.names += [job_name] if job_name and job_name not in job.names else []
            job.unfinished.append(self._id)
            self._write(job)

    @contextlib.contextmanager
    def turn(self, used: set[str], succeeded: bool) -> Iterator[Turn]:
        """The block writes the bundle, and no other task does meanwhile. Raises OSError."""
        with self._locked(), self._running:
            job = self._read()
            if self._id not in job.unfinished:  # the folder was deleted, so we know too little
                job.unfinished.append("unknown")
            others = [task for task in job.unfinished if task != self._id]
            may_drop = succeeded and not others
            if may_drop and job.names and self._bundle.exists() and not self._former.exists():
                shutil.copyfile(self._bundle, self._former)
            must_restore = not succeeded and self._former.exists()
            try:
                yield Turn(frozenset(job.used), may_drop, self._former if must_restore else None)
                job.used = sorted({*job.used, *used})
                job.unfinished = others if succeeded else job.unfinished
                self._write(job)
            finally:
                if not job.names and self._is_alone():
                    self._running.close()  # NFS cannot delete an open file
                    for name in ("running", "state.json", "former", "lock"):
                        (self._folder / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        while (file := self._try_lock()) is None:
            pass
        try:
            with file:
                yield
        finally:
            with contextlib.suppress(OSError):  # it is empty only after the last task
                self._folder.rmdir()

    def _try_lock(self) -> BinaryIO | None:
        """None if the last task of another job deleted the lock while we waited for it."""
        path = self._folder / "lock"
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            file = stack.enter_context(open(path, "a+b"))
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                stack.pop_all()
                return file
        return None

    def _is_alone(self) -> bool:
        try:
            fcntl.flock(self._running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _read(self) -> _Job:
        try:
            return _Job(**json.loads((self._folder / "state.json").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # a killed task may have torn it
            return _Job()

    def _write(self, job: _Job) -> None:
        (self._folder / "state.json").write_text(json.dumps(vars(job)))
