"""`stats --prometheus`: the text format, for node_exporter's textfile collector."""

from __future__ import annotations

import collections
import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from kernelcache._host.settings.config import settings
from kernelcache._model.key import digest, to_json
from kernelcache._model.reason import Outcome
from kernelcache._model.spent import PHASES
from kernelcache._reports import events, words
from kernelcache._reports.entries import folder
from kernelcache._reports.failure import Failure
from kernelcache._reports.summary import LAYER_HIT, Summary
from kernelcache._store.local.directory import Directory
from kernelcache._store.tiers import Store

if TYPE_CHECKING:
    from prometheus_client import Metric

# Values by what `sample` gives: a name and its labels as JSON, so that a memo can keep them.
Samples = dict[str, float]

_HELP = {
    "hits_total": "Hits by tier, and by whether a shortcut spared the trace.",
    "compiles_total": "Lookups that compiled.",
    "uncacheable_total": "Compiles whose result could not be stored.",
    "lock_timeouts_total": "Compiles after waiting in vain for another process.",
    "errors_total": "Lookups that raised.",
    "remote_failures_total": "Misses while the remote could not be read or written.",
    "spent_seconds_total": "Time in lookups, by phase.",
    "saved_seconds_total": "Time that hits have saved.",
    "waited_seconds_total": "Time spent waiting for another process's compile.",
    "size_bytes": "The size of the cache folder.",
    "files": "The files in the cache folder.",
    "entries": "The results in the cache folder.",
    "max_size_bytes": "The limit of the folder's size, or 0 for none.",
    "max_files": "The limit of the folder's files, or 0 for none.",
    "remote_size_bytes": "The size of the remote.",
    "remote_files": "The entries of every kind in the remote.",
}
_TIERS = {
    Outcome.DISK_HIT.value: "disk",
    LAYER_HIT: "layer",
    Outcome.REMOTE_HIT.value: "remote",
    Outcome.WAITED.value: "waited",
}
_COUNTS = ("uncacheable", "lock_timeouts", "errors", "remote_failures")
_GONE = "gone"


def sample(name: str, job: str | None, **labels: str) -> str:
    """Prometheus keeps the label `job` for itself."""
    labels |= {"kernelcache_job": job} if job else {}
    return to_json([name, {label: words.printable(text) for label, text in labels.items()}])


def _of(summary: Summary, dsl: str, job: str | None) -> Samples:
    totals = summary.totals()
    found = {
        sample("hits_total", job, dsl=dsl, tier=tier, path=path): summary.hits[outcome, traced]
        for outcome, tier in _TIERS.items()
        for traced, path in ((False, "shortcut"), (True, "traced"))
    }
    return {
        **found,
        sample("compiles_total", job, dsl=dsl): totals["compiled"],
        **{sample(f"{name}_total", job, dsl=dsl): totals[name] for name in _COUNTS},
        **{
            sample("spent_seconds_total", job, dsl=dsl, phase=phase): totals[f"{phase}_ms"] / 1e3
            for phase in PHASES
        },
        sample("saved_seconds_total", job, dsl=dsl): totals["saved_ms"] / 1e3,
        sample("waited_seconds_total", job, dsl=dsl): totals["wait_ms"] / 1e3,
    }


def _sum(parts: Iterable[Mapping[str, float]]) -> Samples:
    total: Samples = collections.defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] += value
    return total


def counters(directory: Directory, since: float, job: str | None, *, lasting: bool) -> Samples:
    """With `lasting`, the days whose events have expired still count."""
    summaries: dict[tuple[str, str], Summary] = collections.defaultdict(Summary)
    for file in events.files(directory, since):
        for event in events.in_file(folder.path_of(directory, file), since, job):
            summaries[file.name[:10], event.dsl].add(event)
    days: dict[str, Samples] = collections.defaultdict(dict)
    for (day, dsl), summary in summaries.items():
        days[day] |= _of(summary, dsl, job)
    if lasting:
        days |= _with_expired(
            Store(directory, settings()), digest(to_json(["samples", since, job])), days
        )
    return _sum(days.values()) or _of(Summary(), "", job)


def _with_expired(store: Store, memo: str, days: dict[str, Samples]) -> dict[str, Samples]:
    """Prometheus takes a counter that falls for a restart, and counts all of it again."""
    earlier: dict[str, Samples] = {}
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        stored = json.loads(store.read_memo(memo))
        earlier = {day: {n: float(v) for n, v in stored[day].items()} for day in stored}
    today = time.strftime("%Y-%m-%d", time.gmtime())
    past = {day: dict(days[day]) for day in days if day < today}
    for day in past.keys() & earlier.keys():  # one host's file of a day may expire before another's
        past[day] |= {n: v for n, v in earlier[day].items() if v > past[day].get(n, 0)}
    if gone := [earlier[day] for day in earlier.keys() - past.keys()]:
        past[_GONE] = _sum(gone)
    if past != earlier:
        store.write_memo(memo, to_json(past).encode())
    return past


class _Families:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def collect(self) -> Iterator[Metric]:
        from prometheus_client import Metric

        parsed = [(json.loads(one), value) for one, value in sorted(self._samples.items())]
        for name, meaning in _HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(f"kernelcache_{name.removesuffix('_total')}", meaning, kind)
            for (own, labels), value in parsed:
                if own == name:
                    metric.add_sample(f"kernelcache_{name}", labels, round(value, 6))
            if metric.samples:
                yield metric


def as_text(samples: Samples) -> bytes:
    try:
        import prometheus_client
    except ImportError:
        raise Failure("--prometheus needs a library: pip install prometheus-client") from None
    return prometheus_client.generate_latest(_Families(samples))
