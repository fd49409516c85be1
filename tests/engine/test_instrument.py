"""`kernelcache.instrument` for CuTe DSL compile functions."""

import functools

import pytest
from harness import needs

from kernelcache import capture, jit_cache
from kernelcache.instrument import instrument_cutedsl_compile, instrumented_cutedsl_cache


def rows(events):
    return [(e.op, e.dsl, e.outcome, e.key, e.hits, e.misses) for e in events]


@pytest.mark.parametrize("stacked", [True, False])
def test_over_our_cache_one_call_gives_one_event(stacked):
    def body(n):
        return bytes(n)

    def key(n):
        return f"N{6 // n}"

    if stacked:
        build = instrument_cutedsl_compile("aten::topk", key_fn=key)(jit_cache(body))
    else:
        build = instrumented_cutedsl_cache("aten::topk", key_fn=key)(body)
    with capture() as events:
        build(1), build(1), build(0)
        build.cache.clear()
        build(1)
    assert rows(events) == [
        ("aten::topk", "cutedsl", "compiled", "N6", 0, 1),
        ("aten::topk", "cutedsl", "memory_hit", "N6", 1, 1),
        ("aten::topk", "cutedsl", "compiled", "n=0", 1, 2),
        ("aten::topk", "cutedsl", "disk_hit", "N6", 2, 2),
    ]
    assert events[2].reason == "argument n was 1, now 0"
    assert (build.cache_info()[:2], build.__name__) == ((2, 2), "body")


def test_over_another_cache_and_over_none():
    memo = instrument_cutedsl_compile("memo")(functools.lru_cache(lambda n: n))
    plain = instrument_cutedsl_compile("plain")(lambda n, k=0: n)
    inner = jit_cache(lambda n: bytes(n))
    both = instrument_cutedsl_compile("both")(lambda: (inner(1), inner(2)))
    with capture() as events:
        memo(1), memo(1), plain(1, k="x"), both()
    assert rows(events) == [
        ("memo", "cutedsl", "compiled", "1", 0, 1),
        ("memo", "cutedsl", "memory_hit", "1", 1, 1),
        ("plain", "cutedsl", "uncacheable", "1, k='x'", 0, 1),
        ("both", "cutedsl", "compiled", "", 0, 1),
    ]
    memo.cache_clear()
    assert (memo.cache_info().currsize, hasattr(plain, "cache_info")) == (0, False)


@pytest.mark.parametrize("cache", [jit_cache, functools.cache, lambda fn: fn])
def test_an_error_is_timed_reported_and_raised_unchanged(cache):
    error = ValueError("bad tile")

    def fail(n):
        raise error

    with capture() as events, pytest.raises(ValueError, match="bad tile") as raised:
        instrument_cutedsl_compile("op")(cache(fail))(1)
    (event,) = events
    assert raised.value is error
    assert (event.outcome, event.compiled, event.reason) == ("error", False, "ValueError: bad tile")
    assert event.wall_ms > 0


@needs("quack")
def test_over_quacks_cache(project):
    main = """
        import cutlass, kernelcache, probe
        from kernelcache.instrument import instrument_cutedsl_compile
        from quack.softmax import Softmax
        build = instrument_cutedsl_compile("softmax")(Softmax.compile)
        with kernelcache.capture() as events:
            for step in range(3):
                build(cutlass.Float32, cutlass.Float32, 64)
                if step == 1:
                    build.cache.clear()
        probe.report([(event.outcome, event.key, event.hits, event.misses) for event in events])
    """
    project.write("main.py", main)
    run, key = project.run(env={"QUACK_CACHE_DIR": project.base / "quack"}), "Float32, Float32, 64"
    assert run.result == [
        ["compiled", key, 0, 1],
        ["memory_hit", key, 1, 1],
        ["disk_hit", key, 2, 1],
    ]
    assert run.compiles == 1
