"""`jit_cache` and `compile_and_cache` in one process."""

import asyncio
import dataclasses
import functools
import gc
import inspect
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache
from kernelcache import compile_and_cache, compile_only_mode, is_compile_only, jit_cache


def test_memory_then_disk_then_compile():
    ran = []

    @jit_cache
    def build(n):
        """Builds."""
        ran.append(n)
        return bytes(n)

    assert build(2) is build(2)
    assert tuple(build.cache_info()) == (1, 1, None, 1)
    assert dict(build.cache) == {(2,): b"\0\0"}
    build.cache_clear()
    assert tuple(build.cache_info()) == (0, 0, None, 0)
    assert build(2) == b"\0\0"
    assert (ran, build.cache_info().hits, build.cache_info().misses) == ([2], 1, 0)
    assert (build.__name__, build.__doc__, str(inspect.signature(build))) == (
        "build",
        "Builds.",
        "(n)",
    )
    assert build.__wrapped__(1) == b"\0"
    assert ran == [2, 1]


def test_removing_from_the_cache_attribute_is_seen_by_the_next_call():
    build = jit_cache(lambda n: [n])
    first = build(1)
    assert build(1) is first
    del build.cache[(1,)]
    assert build(1) is not first


def test_static_methods_in_either_order():
    class Kernel:
        @staticmethod
        @jit_cache
        def one(n):
            return b"one"

        @jit_cache(op="two")
        @staticmethod
        def two(n):
            return b"two"

    assert (Kernel.one(1), Kernel().one(1), Kernel().two(1)) == (b"one", b"one", b"two")
    assert Kernel.one.cache_info().misses == Kernel.two.cache_info().misses == 1


def test_position_keyword_and_default_are_one_entry(project):
    @jit_cache
    def build(a, b=2, *, c=3, **more):
        return repr((a, b, c, more)).encode()

    for _ in range(2):
        assert len({build(1), build(1, 2), build(b=2, a=1), build(1, c=3)}) == 1
    assert build(1, x=1, y=2) != build(1, y=2, x=1)  # the function can see their order
    assert build.cache_info().misses == len(project.entries("result")) == 3


def test_equal_values_of_different_types_are_separate_entries(project):
    build = jit_cache(lambda value: repr(value).encode())
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), (True,), ((0.0,),), ((-0.0,),)]
    for _ in range(3):
        assert [build(value).decode() for value in values] == list(map(repr, values))
    assert build.cache_info().misses == len(project.entries("result")) == len(values)


def test_an_argument_that_is_changed_between_calls_is_seen():
    @dataclasses.dataclass(eq=False)
    class Config:
        tile: int

    build, config = jit_cache(lambda config: bytes([config.tile])), Config(1)
    assert build(config) == build(config) == b"\1"
    config.tile = 2
    assert build(config) == b"\2"


@pytest.mark.parametrize("name", ["__kernelcache_key__", "__quack_cache_key__"])
@pytest.mark.parametrize("form", [lambda method: method, property])
def test_an_object_states_its_identity(name, form):
    class Handle:
        def __init__(self, size):
            self.size, self.lock = size, threading.Lock()

    setattr(Handle, name, form(lambda self: ("handle", self.size)))
    build = jit_cache(lambda handle: bytes([handle.size]))
    handle = Handle(1)
    assert [build(handle), build(Handle(1)), build(Handle(2))] == [b"\1", b"\1", b"\2"]
    handle.size = 2
    assert build(handle) == b"\2"
    assert build.cache_info().misses == 2


def test_functions_classes_and_partials_are_arguments():
    def scaled(factor):
        class Scale:
            def __call__(self, x):
                return x * factor

        return Scale

    build = jit_cache(lambda make: bytes([make()(2) if isinstance(make, type) else make(2)]))
    given = [lambda x: x + 1, lambda x: x + 2, scaled(3), scaled(4)]
    given += [functools.partial(pow, 3), functools.partial(pow, 4)]
    for misses in (6, 0):
        assert [build(make)[0] for make in given] == [3, 4, 6, 8, 9, 16]
        assert build.cache_info().misses == misses
        build.cache_clear()


def test_a_live_object_compiles_uncached_with_one_warning_and_is_let_go(caplog, project):
    class Tensor:
        pass

    build, tensor = jit_cache(lambda n, x: b"kernel"), Tensor()
    assert build(1, tensor) == build(1, tensor) == b"kernel"
    assert (build.cache_info().misses, project.entries()) == (2, [])
    assert len(caplog.messages) == 1
    assert "argument x" in caplog.text
    assert project.events()[-1]["outcome"] == "uncacheable"
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None


def test_an_address_in_a_string_gets_one_warning(caplog):
    build, things = jit_cache(lambda label: b"kernel"), [object(), object()]
    for thing in things:
        build(repr(thing))
    assert len(caplog.messages) == 1
    assert "argument label" in caplog.text


def test_a_wrong_call_raises_pythons_own_error():
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        jit_cache(lambda n: b"")()
    with pytest.raises(TypeError, match="op="):
        jit_cache("softmax")
    with pytest.raises(TypeError, match="encode"):
        jit_cache(lambda: 1, codec="json")


class Json:
    def encode(self, result):
        return json.dumps(result).encode()

    def decode(self, data):
        return json.loads(data)


def test_a_codec_stores_anything():
    build = jit_cache(lambda n: {"n": n}, codec=Json())
    assert isinstance(Json(), kernelcache.Codec)
    build(1)
    build.cache_clear()
    assert (build(1), build.cache_info().misses) == ({"n": 1}, 0)


@pytest.mark.parametrize("codec", [None, Json()])
def test_a_result_that_cannot_be_stored_is_returned_with_one_warning(codec, caplog, project):
    build = jit_cache(lambda n: {n}, codec=codec)
    assert (build(1), build(2), build(1)) == ({1}, {2}, {1})
    assert (build.cache_info().misses, len(caplog.messages), project.entries()) == (2, 1, [])


def test_a_codec_that_cannot_decode_costs_a_compile(caplog):
    class Broken(Json):
        def decode(self, data):
            raise ValueError("no")

    build = jit_cache(lambda: [1], codec=Broken())
    build()
    build.cache_clear()
    assert (build(), build.cache_info().misses, len(caplog.messages)) == ([1], 1, 1)


def test_compile_and_cache_counts_the_key_and_what_the_function_reaches():
    def build(key, value):
        return compile_and_cache(key, lambda: repr(value).encode())

    with kernelcache.capture() as events:
        results = [build("a", 1), build("a", 1), build("a", 1.0), build("b", 1), build("a", [1])]
        results += [build("a", [1])]
    assert results == [b"1", b"1", b"1.0", b"1", b"[1]", b"[1]"]
    assert [event.compiled for event in events] == [True, False, True, True, True, False]
    assert events[1].outcome == "memory_hit"


def test_an_inner_functions_memory_does_not_leak_into_an_outer_entry():
    settings = {"tile": 1}
    inner = jit_cache(lambda: bytes([settings["tile"]]))
    outer = jit_cache(lambda n: inner() * n)
    assert outer(1) == b"\1"
    settings["tile"] = 2
    assert outer(2) == b"\2\2"


@pytest.mark.parametrize("error", [RuntimeError("no"), KeyboardInterrupt(), OSError(28, "full")])
def test_a_failing_compile_raises_once_and_leaves_nothing(error, project):
    ran = []

    def fail(n):
        ran.append(n)
        raise type(error)(*error.args)

    fail.__kernelcache_key__ = "fail"
    build = jit_cache(fail)
    with pytest.raises(type(error)) as raised:
        build(1)
    assert (raised.value.args, raised.value.__context__) == (error.args, None)
    assert (ran, project.entries(), len(build.cache)) == ([1], [], 0)
    # Another thread would time out on a lock that was left.
    kernelcache.configure(lock_timeout=0)
    with ThreadPoolExecutor() as pool:
        assert type(pool.submit(build, 1).exception()) is type(error)
    assert [event["outcome"] for event in project.events()] == ["error", "error"]
    assert ran == [1, 1]


class Launcher:
    def __call__(self, x):
        return x + 1

    def encode(self, result):
        return b""

    def decode(self, data):
        return Launcher()


def test_compile_only_mode_fills_the_cache_and_launches_nothing(project):
    build = jit_cache(lambda n: Launcher(), codec=Launcher())
    assert build(0)(1) == build(0)(1) == 2
    with compile_only_mode():
        with compile_only_mode():
            kept = build(1)
        assert is_compile_only()
        assert (kept(1), build(0)(1)) == (None, None)
        assert jit_cache(lambda: b"cubin")() == b"cubin"
    assert not is_compile_only()
    assert type(build(1)) is Launcher
    assert (kept(1), build.cache_info().misses, len(project.entries("result"))) == (2, 2, 3)


def test_compile_only_mode_is_local_to_a_thread_or_task():
    async def task(inside, entered, seen):
        with compile_only_mode() if inside else kernelcache.override():
            entered.append(None)
            while len(entered) < 2:
                await asyncio.sleep(0)
            seen.append((inside, is_compile_only()))
            await asyncio.sleep(0)

    async def both():
        entered, seen = [], []
        await asyncio.gather(task(True, entered, seen), task(False, entered, seen))
        return sorted(seen)

    assert asyncio.run(both()) == [(False, False), (True, True)]
    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_compile_only()))
    with compile_only_mode():
        thread.start()
        thread.join()
    assert seen == [False]


def test_importing_loads_no_library(project):
    code = """if True:
        import sys
        before = {*sys.modules, "_missing_stdlib_info"}  # Python 3.15 does not list it as its own
        import kernelcache, probe
        kernelcache.jit_cache(lambda: b"")()
        tops = {name.partition(".")[0] for name in set(sys.modules) - before}
        probe.report(sorted(tops - sys.stdlib_module_names))
    """
    assert project.run("-c", code).result == ["kernelcache", "probe"]


def test_an_inner_functions_memory_does_not_leak_through_a_thread():
    settings = {"tile": 1}
    inner = jit_cache(lambda: bytes([settings["tile"]]))
    with ThreadPoolExecutor(1) as pool:
        outer = jit_cache(lambda: pool.submit(inner).result())
        assert pool.submit(inner).result() == inner() == b"\1"
        settings["tile"] = 2
        assert outer() == b"\2"


def test_a_function_with_an_assert_in_a_test_module_is_stored(project):
    @jit_cache
    def build(n):
        assert n > 0
        return bytes(n)

    build(1)
    assert len(project.entries("result")) == 1
