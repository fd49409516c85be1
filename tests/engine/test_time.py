"""Where the time went: each moment counts once, and all three views agree."""

import collections
import gc
import json
import re
import sys
import time

import pytest
from hypothesis import given, strategies

import kernelcache
from kernelcache import adapter
from kernelcache._cli.output import duration
from kernelcache._engine.account import Saved

MAIN = """
    import contextvars, time, probe
    from concurrent.futures import ThreadPoolExecutor
    from kernelcache import adapter

    class Sleep(adapter.Compile):
        def __init__(self, dsl, n, inner=lambda: None):
            self.op, self.dsl, self.n, self.inner = f"{dsl}_op", dsl, n, inner

        def key(self, inputs):
            inputs.argument("n", self.n)

        def build(self, out, inputs):
            self.inner()
            time.sleep(0.3)
            out.add("data", b"")

        def load(self, artifact):
            self.inner()

    def kernels():
        adapter.cached(Sleep("kernel", 0))
        with ThreadPoolExecutor(4) as pool:
            for n in range(1, 5):
                pool.submit(contextvars.copy_context().run, adapter.cached, Sleep("kernel", n))

    started = time.perf_counter()
    with adapter.SplitLookup("front_op", "front") as lookup:
        lookup.tracing()
        time.sleep(0.3)
        adapter.cached(Sleep("graph", 0, kernels))
    probe.report((time.perf_counter() - started) * 1e3)
"""


def test_nested_and_parallel_compiles_count_once_in_every_view(project):
    project.write("main.py", MAIN)
    run = project.cli("run", "--summary", "--", sys.executable, "main.py")
    stats = project.cli("stats", "--json").json()
    assert (stats["compiled"], stats["hit_rate"]) == (6, 0)
    assert 1200 <= stats["wall_ms"] <= run.result
    by_dsl = {row["dsl"]: row for row in stats["compilers"]}
    least = [("front", "trace", 300), ("graph", "compile", 300), ("kernel", "compile", 550)]
    assert all(by_dsl[dsl][f"{phase}_ms"] >= ms for dsl, phase, ms in least)
    phases = ("trace", "compile", "tune", "wait", "load", "other")
    for parts in (
        [stats[f"{phase}_ms"] for phase in phases],
        *([row["wall_ms"] for row in stats[name]] for name in ("compilers", "functions")),
    ):
        assert sum(parts) == pytest.approx(stats["wall_ms"], abs=0.1)

    spent, compiling = (f"{stats[name] / 1e3:.1f} s" for name in ("wall_ms", "compile_ms"))
    assert f"saw {spent} spent: kernel compile" in run.stderr
    assert f"0 hits, 6 compiles ({compiling})" in run.stderr
    spent, compiling = duration(stats["wall_ms"]), duration(stats["compile_ms"])
    assert re.search(rf"total +6 +0 .* {compiling} .* {spent}\n", project.cli("stats").stdout)
    page = project.cli("report", "-o", "-").stdout
    assert f"<b>{spent}</b>spent" in page and f"<b>{compiling}</b>compiling" in page

    project.cli("stats", "--zero")
    project.run()
    warm = project.cli("stats", "--json").json()
    assert (warm["hit_rate"], warm["disk_hits"]) == (1, 6) and warm["trace_ms"] >= 300


def test_what_is_saved_counts_once_however_many_ranks_and_threads_hit(project):
    project.write("main.py", MAIN)
    cold = project.run().result
    ranks = '"$0" main.py & "$0" main.py & "$0" main.py; wait'
    project.cli("run", "--summary-json", "out.json", "--", "sh", "-c", ranks, sys.executable)
    # Of the cold run's four sleeps in a row, the first is a trace that is never saved.
    saved = json.loads((project.root / "out.json").read_text())["saved_ms"]
    assert 450 < saved <= cold - 300
    by_process = collections.Counter()
    for event in project.events():
        by_process[event["pid"]] += event["saved_ms"]
    assert max(by_process.values()) <= cold - 300


@given(strategies.lists(strategies.tuples(*[strategies.integers(0, 20)] * 2)))
def test_stretches_of_time_are_saved_once(stretches):
    saved, seconds = Saved(), set()
    for end, length in stretches:
        new = set(range(end - length, end)) - seconds
        assert saved.add(end, length * 1000) == len(new) * 1000
        seconds |= new


def test_the_start_is_accounted_for_from_the_beginning_of_the_process(project):
    project.write("slow.py", "import time; time.sleep(0.5)")
    project.write("lazy.py", "import time; time.sleep(0.5)")
    project.write(
        "kernels.py",
        """
        import time, warnings
        from kernelcache import adapter
        warnings.warn("points at the importer", stacklevel=2)

        class Kernel(adapter.Compile):
            op = dsl = "kernel"
            def key(self, inputs): pass
            def build(self, out, inputs):
                import lazy
                time.sleep(0.7)

        adapter.cached(Kernel())
        """,
    )
    project.write("main.py", "import slow, time\ntime.sleep(0.3)\nimport kernels\ntime.sleep(1)")
    command = ("sh", "-c", 'sleep 0.2; "$0" main.py; true', sys.executable)
    began = time.perf_counter()
    run = project.cli("run", "--summary", "--summary-json", "out.json", "--", *command)
    took = (time.perf_counter() - began) * 1e3
    figures = json.loads((project.root / "out.json").read_text())
    least = {"launch_ms": 180, "imports_ms": 1000, "lookups_ms": 700, "program_ms": 300}
    assert [name for name, ms in least.items() if figures["start"][name] < ms] == []
    assert sum(figures["start"].values()) <= took - 1000
    assert figures["start"]["lookups_ms"] == pytest.approx(figures["wall_ms"])
    imports = figures["start"]["imports_ms"]
    assert f"imports {imports / 1e3:.1f} s, compilers and the cache" in run.stderr
    assert f"<td>{duration(imports)}</td>" in project.cli("report", "-o", "-").stdout
    assert "main.py:3: UserWarning: points at the importer" in run.stderr


class Graph(adapter.Compile):
    op, dsl = "graph", "test"

    def __init__(self, size=4):
        self.size = size

    def key(self, inputs):
        inputs.value("traced graph", str(self.size).encode())

    def describe(self):
        return {"input 0": f"[{self.size}]"}

    def build(self, out, inputs):
        out.add("data", b"graph")

    def load(self, artifact):
        return artifact["data"]


def test_a_get_whose_put_never_comes_still_has_an_event():
    with kernelcache.capture() as events:
        with pytest.raises(adapter.Miss):
            adapter.get(Graph())
        gc.collect()
    (event,) = events
    assert event.outcome == "uncacheable"
    assert event.reason == "first compile; not stored: the library handed over no result"


def test_compiles_between_a_get_and_its_put_count_once():
    outer, inner, started = Graph(1), Graph(2), time.perf_counter()
    with kernelcache.capture() as events:
        for graph in (outer, inner):
            with pytest.raises(adapter.Miss):
                adapter.get(graph)
        time.sleep(0.2)
        adapter.put(inner)
        adapter.put(outer)
    assert 200 <= sum(event.own_ms for event in events) <= (time.perf_counter() - started) * 1e3


def test_a_split_lookup_has_one_event_however_it_ends():
    def ask(size, then):
        with adapter.SplitLookup("graph", "test") as lookup:
            try:
                lookup.get(graph := Graph(size), lock=True)
            except adapter.Miss:
                then(lookup, graph)

    with kernelcache.capture() as events:
        ask(4, lambda lookup, graph: (lookup.compiling(), lookup.put(graph)))
        ask(4, None)
        ask(8, lambda lookup, graph: None)
        with pytest.raises(ZeroDivisionError):
            ask(8, lambda lookup, graph: (lookup.compiling(), 1 / 0))
        with kernelcache.no_compile():
            with pytest.raises(kernelcache.CompileForbidden, match=r"input 0 was \[4\], now \[8\]"):
                ask(8, lambda lookup, graph: lookup.compiling())
            ask(8, lambda lookup, graph: (lookup.found_elsewhere("its own"), lookup.put(graph)))
            ask(8, None)
    outcomes = ["compiled", "disk_hit", "error", "error", "disk_hit", "disk_hit"]
    assert [event.outcome for event in events] == outcomes
