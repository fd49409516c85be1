"""Where the time went: each moment counts once, and all three views agree."""

import gc
import re
import sys
import time

import pytest

import kernelcache
from kernelcache import adapter
from kernelcache._cli.output import duration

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
