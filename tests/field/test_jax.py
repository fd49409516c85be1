"""JAX on the CPU."""

import servers
from field_harness import cold, for_all, only, pytest_generate_tests, warm  # noqa: F401

OWN_FOLDER = """
import jax
jax.config.update("jax_compilation_cache_dir", "../{}")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
"""


@for_all
@only("xla")
def test_the_users_folder_is_filled_and_used_and_may_move(cold):
    first, second = map(OWN_FOLDER.format, ("first", "second"))
    cold.check(cold.job(before=first), [222], 1)
    cold.check(cold.job(before=second), [222], 0)
    for folder in (first, second):
        cold.check(cold.job(before=folder + "without_caches()"), [222], 0)
    other = {"KERNELCACHE_DIR": cold.base / "other", "KERNELCACHE_ON_COMPILE": "error"}
    cold.check(cold.job(before=first, **other), [222], 0)
    cold.check(cold.job(**other), [222], 0)


SERIALISED = """
from jax.experimental import serialize_executable as exe
compiled, x = build(1)
ask(2, 3)
probe.report([run((exe.deserialize_and_load(*exe.serialize(compiled)), x))])
"""


@for_all
@only("xla")
def test_a_hit_can_be_serialised_by_the_user(cold):
    for compiles in (3, 0):
        run = cold.job(SERIALISED)
        assert (run.results[1], run.compiles) == ([222], compiles)


CALLBACK = """
import jax, numpy
step = jax.jit(lambda x: jax.pure_callback(lambda a: numpy.asarray(a) * {}, x, x))
probe.report([int(step(numpy.int32(1)))])
"""


@for_all
@only("xla")
def test_a_hit_calls_the_present_python_callback(cold):
    cold.check(cold.job(CALLBACK.format(2)), [2], 1)
    cold.check(cold.job(CALLBACK.format(3)), [3], 0)


@only("xla")
def test_jaxs_off_switch_and_a_dump_get_a_real_compile(warm):
    off = "import jax; jax.config.update('jax_enable_compilation_cache', False)"
    warm.check(warm.job(before=off), [222], 1)
    assert warm.reason() == "JAX's compilation cache is off"
    warm.check(warm.job(XLA_FLAGS="--xla_dump_to=dump"), [222], 1)
    assert list(warm.root.glob("dump/*fill*"))


RANK = """
import jax, numpy
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize("127.0.0.1:{0}", 2, {1}, coordinator_bind_address="127.0.0.1:{0}")
probe.report([int(jax.jit(lambda x: x * 2)(numpy.int32(1)))])
"""


@only("xla")
def test_ranks_never_wait_for_each_other_and_each_stores_its_own(cold):
    def start(*folders, hold=""):
        port = servers.free_port()
        return [
            cold.fork(
                RANK.format(port, rank),
                before=hold,
                KERNELCACHE_DIR=cold.base / folder,
            )
            for rank, folder in enumerate(folders)
        ]

    # Each compile goes on only when the other has begun, as with XLA's shared tuning.
    meet = """probe.during_compile(lambda: (
        os.rename("a" if os.path.exists("a") else "b", f"{os.getpid()}"), wait_while("b")))"""
    cold.write("a", ""), cold.write("b", "")
    assert [r.finish(timeout=200).compiles for r in start("one", "one", hold=meet)] == [1, 1]
    assert [r.finish().compiles for r in start("one", "two")] == [0, 1]
    runs = [rank.finish() for rank in start("one", "two")]
    assert [(run.result, run.compiles) for run in runs] == [([2], 0)] * 2
