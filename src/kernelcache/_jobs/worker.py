"""The worker process: reads a task on each line, and answers with how it ended."""

from __future__ import annotations

import difflib
import gc
import itertools
import json
import logging
import os
import resource
import sys
import time
import types

from kernelcache._engine import activation, waiting
from kernelcache._engine.frame import Trial, Trying
from kernelcache._engine.sinks import capture
from kernelcache._functions import shortcut
from kernelcache._host import adapters, recording
from kernelcache._host.environment import AHEAD
from kernelcache._host.modes import compile_only_mode
from kernelcache._host.settings.config import override, setting
from kernelcache._jobs import task as tasks
from kernelcache._jobs.task import Precompiled, Task
from kernelcache._model.decoding import resolve
from kernelcache._model.errors import Busy, CompileForbidden, Malformed, Unencodable, cause

# New objects between collections. Python's default makes importing a DSL a fifth slower.
_COLLECT_AFTER = 100_000
# A kind that is less like ours than this may be that of an adapter which is not installed.
_SLIP = 0.85


def _replay(task: Task) -> None:
    kinds = {"jit_cache": "kernelcache._functions.function:replay"}
    for adapter in adapters.table(search=True).values():
        kinds |= adapter.replays
    if task.kind not in kinds:
        if close := difflib.get_close_matches(task.kind.lower(), kinds, 1, _SLIP):
            raise Malformed(f"{task.kind!r} is no kind of request, but {close[0]!r} is")
        raise Unencodable(f"this release cannot replay a request of the kind {task.kind!r}")
    trial = Trial()
    try:
        with Trying(trial if task.request.get(recording.FAILS) else None):
            resolve(kinds[task.kind])(task.request, task.is_retargeted)
    except Exception:
        if trial.error is None or not trial.is_own:
            raise


def perform(task: Task, allowed: str) -> Precompiled:
    started, status, reason, remedy = time.perf_counter(), tasks.CACHED, "", ""
    with (
        capture() as events,
        compile_only_mode(),
        override(on_compile="allow" if allowed in (tasks.COMPILE, tasks.AHEAD) else "error"),
        setting(waiting.passes_over_busy, allowed == tasks.AHEAD),
        setting(waiting.ahead_seconds, task.cost_ms / 1e3 if allowed == tasks.AHEAD else None),
        setting(shortcut.may_trace, allowed != tasks.LOOK),
    ):
        try:
            _replay(task)
        except Busy:
            status, reason = tasks.SKIPPED, "another process is compiling it"
        except CompileForbidden as forbidden:
            status, reason = tasks.MISSING, forbidden.reason
        except Malformed as error:
            status, reason = tasks.MALFORMED, str(error)
        except Unencodable as error:
            status, reason = tasks.SKIPPED, str(error)
        except (Exception, SystemExit) as error:
            status, reason, remedy = tasks.FAILED, cause(error), _remedy(error)
    compiled = [event for event in events if event.compiled]
    if status == tasks.CACHED and compiled:
        is_lost = compiled[-1].outcome == "uncacheable" or not compiled[-1].entry
        status, reason = tasks.FAILED if is_lost else tasks.COMPILED, compiled[-1].reason
    return Precompiled(
        task.op,
        events[-1].key if events else "",
        task.target,
        status,
        reason,
        time.perf_counter() - started,
        sorted({event.entry for event in events if event.entry}),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        remedy,
    )


def _remedy(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return (
            "run precompile in the folder where the job was recorded, "
            "with its Python and PYTHONPATH."
        )
    if isinstance(error, AttributeError) and isinstance(error.obj, types.ModuleType):
        return "if a function was renamed or removed, record into a new file."
    return ""


def main() -> None:
    gc.set_threshold(_COLLECT_AFTER)
    if AHEAD in os.environ:
        os.nice(19)
    # The streams that we were given carry the tasks, so the code that we run gets others.
    with open(os.dup(0)) as asked, open(os.dup(1), "w") as answers, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        handler = logging.StreamHandler()
        handler.setLevel(logging.WARNING)
        handler.setFormatter(logging.Formatter(f"{tasks.WARNING}%(message)s"))
        logging.getLogger("kernelcache").addHandler(handler)
        sys.path[:0] = json.loads(asked.readline())
        activation.enable()
        for task, allowed in itertools.takewhile(bool, map(json.loads, asked)):
            print(json.dumps(perform(Task(*task), allowed)), file=answers, flush=True)
    gc.freeze()  # or the exit would search all of torch for garbage


if __name__ == "__main__":
    main()
