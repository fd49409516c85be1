"""From recordings, or from a function and its arguments, to tasks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from kernelcache._engine.sinks import recorder
from kernelcache._host import target
from kernelcache._host.profiles import Profile
from kernelcache._host.recording import Recorded
from kernelcache._host.settings.config import settings
from kernelcache._jobs import schedule
from kernelcache._jobs.task import SKIPPED, Precompiled, Task
from kernelcache._model.errors import Unencodable
from kernelcache._model.key import to_json
from kernelcache._model.reason import TUNING


def plan(
    recorded: Sequence[Recorded], targets: Sequence[str], devices: Sequence[Profile] = ()
) -> tuple[list[Task], list[Precompiled]]:
    """The tasks, for each target or else the recorded one, and what cannot be replayed.

    A request is replayed on its recorded GPU, unless `devices` has others for that target.
    """
    known = _devices_in(recorded)
    tasks: dict[str, Task] = {}
    skipped = {}
    for one in recorded:
        if one.op.startswith(TUNING):  # it needs a GPU, and its candidates have their own lines
            continue
        if one.problem:
            skipped[one.op, one.problem] = Precompiled(one.op, "", one.target, SKIPPED, one.problem)
            continue
        wanted: str | None
        for wanted in targets or (one.target,):
            is_other = (wanted or "").rstrip("af") != (one.target or "").rstrip("af")
            own = [known[one.device.name]] if one.device and one.device.fits(wanted) else []
            # An older line, or one from another GPU, is best served by the recording's GPU.
            others = [device for device in known.values() if device.fits(wanted)]
            chosen = [device for device in devices if device.fits(wanted)] or own or others
            for given in [to_json(device.as_dict()) for device in chosen] or [""]:
                task = Task(one.op, one.kind, one.request, wanted, is_other, one.cost_ms, given)
                name = to_json([one.kind, one.request, wanted, given])
                if name not in tasks or not is_other:
                    tasks[name] = task
    return list(tasks.values()), list(skipped.values())


def _devices_in(recorded: Iterable[Recorded]) -> dict[str, Profile]:
    """One for each model, with all that any line knows of it, so that workers need no restart."""
    found: dict[str, Profile] = {}
    for device in filter(None, (one.device for one in recorded)):
        first = found.get(device.name, device)
        best, other = (device, first) if first.approximate else (first, device)
        found[device.name] = best._replace(values=other.values | best.values)
    return found


def precompile(
    fn: Any, list_of_args: Iterable[Any], executor: Executor | None = None
) -> list[Precompiled]:
    """Fills the cache with `fn`'s result for each item, in parallel and with no GPU.

    An item is a tuple of arguments, a dict of keywords, or a single argument. `fn` is a cached
    function that a worker can import. Returns how each ended, in order; a failure does not raise.
    """
    cached, _ = getattr(fn, "_kernelcache_cached", (None, None))
    if cached is None:
        raise TypeError(f"precompile() takes a function with jit_cache, not {fn!r}")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor= takes a concurrent.futures.Executor, not {executor!r}")
    arch = settings().target or os.environ.get("CUTE_DSL_ARCH") or target.present_arch()
    here = recorder.device_for(arch)
    results: dict[int, Precompiled] = {}
    tasks: dict[int, Task] = {}
    for index, item in enumerate(list_of_args):
        is_keywords = isinstance(item, Mapping)
        args = () if is_keywords else tuple(item) if type(item) in (tuple, list) else (item,)
        op = cached.function.op
        try:
            tasks[index] = Task(
                op,
                "jit_cache",
                cached.function.request(args, dict(item) if is_keywords else {}),
                arch,
                device=to_json(here.as_dict()) if here else "",
            )
        except Unencodable as error:
            results[index] = Precompiled(op, "", arch, SKIPPED, str(error))
    path, places = list(map(os.path.abspath, sys.path)), list(tasks)
    for place, result in schedule.run(list(tasks.values()), executor=executor, path=path):
        results[places[place]] = result
    return [results[index] for index in sorted(results)]
