"""JAX on the CPU."""

import importlib.util
import os
import sys

import pytest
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
    assert not list((cold.base / "other").glob("entries-v1/*/*")), "JAX's key is no proof"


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
jax.distributed.initialize(
    "127.0.0.1:{0}", 2, {1}, coordinator_bind_address="127.0.0.1:{0}",
    cluster_detection_method="deactivate")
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


TWO_PROCESSES = """
import jax, numpy
from jax._src import compiler, distributed, xla_bridge
from jax._src.lib import xla_client
jax.distributed.initialize(
    "127.0.0.1:{0}", 2, {1}, coordinator_bind_address="127.0.0.1:{0}",
    cluster_detection_method="deactivate")
client = distributed.global_state.client
gloo = xla_client._xla.make_gloo_tcp_collectives(client, hostname="127.0.0.1")
xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo))
mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ["x"])
rows, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["x"], []))
x = jax.make_array_from_process_local_data(rows, numpy.int32([10 + {1}]))
"""
# The CPU's compiler does not tune, so a barrier in the compile stands for XLA's sharded tuning.
SPANNING = f"""{TWO_PROCESSES}
original = compiler.backend_compile_and_load

def together(backend, module, devices, options, *more):
    assert "shard_autotuning" not in str(options.env_option_overrides)
    client.wait_at_barrier("tuning", 60_000)
    return original(backend, module, devices, options, *more)

together._kernelcache_hook = together.__wrapped__ = original  # so that it is no input
compiler.backend_compile_and_load = together
total = jax.jit(lambda x: x.sum(), out_shardings=whole)(x)
probe.report([int(total.addressable_data(0))])
"""


@for_all
@only("xla")
def test_a_program_that_spans_processes_is_loaded_by_all_or_by_none(cold):
    def compiles(*folders, second="", warnings=0):
        port = servers.free_port()
        ranks = [
            cold.fork(
                SPANNING.format(port, rank),
                before=second * rank,
                KERNELCACHE_DIR=cold.base / folder,
                KERNELCACHE_LOCK_TIMEOUT=1 if warnings else None,
            )
            for rank, folder in enumerate(folders)
        ]
        runs = [rank.finish(timeout=200) for rank in ranks]
        assert [run.result for run in runs] == [[21], [21]]
        assert len(runs[0].warnings) == warnings, runs[0].stderr
        return [run.compiles for run in runs]

    assert compiles("a", "b") == [1, 1]
    assert compiles("a", "b") == [0, 0]
    assert compiles("a", "new") == [1, 1]
    assert compiles("a", "b") == [1, 1], "their entries are of two compiles"
    assert compiles("a", "b") == [0, 0]
    assert compiles("a", "b", second="kernelcache.disable()", warnings=1) == [1, 1]


ONE_COMPILES_MORE = f"""{TWO_PROCESSES}
if {{1}} in {{2}}:
    jax.jit(lambda x: x.max(), out_shardings=whole).lower(x).compile()
probe.report([int(jax.jit(lambda x: x.sum(), out_shardings=whole)(x).addressable_data(0))])
"""


@for_all
@only("xla")
def test_a_process_does_not_wait_for_a_program_that_the_others_have_left_out(cold):
    def compiles(*with_more):
        port = servers.free_port()
        ranks = [cold.fork(ONE_COMPILES_MORE.format(port, rank, with_more)) for rank in (0, 1)]
        runs = [rank.finish(timeout=100) for rank in ranks]
        # A wait in vain would end in a warning.
        assert [(run.result, run.warnings) for run in runs] == [([21], [])] * 2
        return [run.compiles for run in runs]

    assert compiles(0, 1) == [2, 2]
    assert compiles(0)[0] >= 1
    assert compiles(1)[1] >= 1


GATHERS = f"""{TWO_PROCESSES}
from jax.experimental.multihost_utils import process_allgather

@kernelcache.jit_cache
def widest(n):
    return str(process_allgather(numpy.int32(n)).max())

probe.report([widest(n) for n in [(4, 4), (8, 16)][{{1}}]])
"""


@only("xla")
def test_a_memory_hit_does_not_skip_a_collective(cold):
    port = servers.free_port()
    ranks = [cold.fork(GATHERS.format(port, rank)) for rank in (0, 1)]
    assert [rank.finish(timeout=60).result for rank in ranks] == [["8", "16"]] * 2


FIRST_OPERATION = f"""{TWO_PROCESSES.partition("mesh = ")[0]}
@kernelcache.jit_cache
def device(n):
    return str(jax.numpy.zeros(n).device.process_index)

first = device(1)
client.wait_at_barrier("started", 60_000)
if {{1}}:
    client.wait_at_barrier("stored", 60_000)
probe.report([first, device(2)])
if not {{1}}:
    client.wait_at_barrier("stored", 60_000)
"""


@only("xla")
def test_a_cached_function_may_start_jax_and_never_gets_the_device_of_another_process(cold):
    for _ in ("cold", "warm"):
        port = servers.free_port()
        ranks = [cold.fork(FIRST_OPERATION.format(port, rank)) for rank in (0, 1)]
        assert [rank.finish(timeout=60).result for rank in ranks] == [["0", "0"], ["1", "1"]]


OTHER_ONE_RUNS_ON = f"""{TWO_PROCESSES}
total = jax.jit(lambda x: x.sum(), out_shardings=whole)
total(x).block_until_ready()
if {{1}} in {{2}}:
    {{3}}
probe.report([int(total(x).addressable_data(0))])
"""


@only("xla")
@pytest.mark.parametrize(
    "more", ["jax.jit(jax.numpy.max, out_shardings=whole).lower(x).compile()", "jax.clear_caches()"]
)
def test_a_process_that_compiles_alone_does_not_wait_long_for_others_that_run_on(cold, more):
    for with_more in ((0, 1), (0,)):
        port = servers.free_port()
        codes = (OTHER_ONE_RUNS_ON.format(port, rank, with_more, more) for rank in (0, 1))
        ranks = list(map(cold.fork, codes))
        runs = [rank.finish(timeout=100) for rank in ranks]
        assert [(run.result, run.warnings) for run in runs] == [([21], [])] * 2


SCOPED = """
import jax, numpy
def step(x):
    with jax.named_scope({!r}):
        return jax.numpy.sin(x)
text = jax.jit(step).lower(numpy.ones(4)).compile().as_text()
probe.report([name for name in ("first", "second") if f"/{{name}}/" in text])
"""


@for_all
@only("xla")
def test_what_jaxs_key_misses_is_an_input(cold):
    cold.check(cold.job(SCOPED.format("first")), ["first"], 1)
    cold.check(cold.job("\n\n" + SCOPED.format("first")), ["first"], 0)
    cold.check(cold.job(SCOPED.format("second")), ["second"], 1)

    profile = {"XLA_FLAGS": "--xla_gpu_pgle_profile_file_or_directory_path=profiles"}
    for text, compiles in [("a", 1), ("a", 0), ("b", 1)]:
        cold.write("profiles/step.pbtxt", text)
        cold.check(cold.job(**profile), [222], compiles)
    assert cold.reason() == "step.pbtxt changed"

    if len(cores := os.sched_getaffinity(0)) > 1:
        cold.check(cold.job(before=f"os.sched_setaffinity(0, [{min(cores)}])"), [222], 1)
        cold.check(cold.job(), [222], 1)
        assert cold.reason() == f"CPU threads was 1, now {len(cores)}"


@only("xla")
def test_a_bundle_from_a_host_with_a_warm_folder_is_whole(cold):
    folder = OWN_FOLDER.format("own")
    cold.job(before=folder + "kernelcache.disable()")
    job = ("--", sys.executable, "main.py", "ask(1)", folder)
    assert cold.cli("run", "--bundle", "job.kcb", *job).compiles == 1
    host = {"KERNELCACHE_DIR": cold.base / "new", "KERNELCACHE_READ_ONLY": cold.root / "job.kcb"}
    cold.check(cold.job(**host), [222], 0)


# Each makes the program compute another function than the sine.
PATCH = """
from jax._src import compiler
original = compiler.backend_compile_and_load
def patched(backend, module, *more):
    text = module.operation.get_asm().replace("stablehlo.sine", "stablehlo." + FUNCTION)
    return original(backend, type(module).parse(text, module.context), *more)
compiler.backend_compile_and_load = patched
"""
CLIENT = """
from jax._src.lib import xla_client
original = xla_client.Client.compile_and_load
def patched(client, module, *more, **options):
    text = module.operation.get_asm().replace("stablehlo.sine", "stablehlo." + FUNCTION)
    return original(client, type(module).parse(text, module.context), *more, **options)
xla_client.Client.compile_and_load = patched
"""
PASS = """
import jax.extend.xla
from jax._src.lib import hlo
def transform(proto):
    text = hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string()
    edited = text.replace(" sine(", f" {FUNCTION}(")
    return hlo.hlo_module_from_text(edited).as_serialized_hlo_module_proto()
jax.extend.xla.register_hlo_module_transformation(transform, name="mine", platforms="cpu")
"""
SINE = """
import jax, numpy
probe.report([round(float(jax.jit(jax.numpy.sin)(numpy.float32(0))))])
"""


@for_all
@only("xla")
@pytest.mark.parametrize("code", [PATCH, CLIENT, PASS], ids=["monkeypatch", "client", "pass"])
def test_outside_code_after_jaxs_key_is_an_input(cold, code):
    jax = importlib.util.find_spec("jax").submodule_search_locations[0]
    if code is PASS and not os.path.exists(f"{jax}/extend/xla.py"):
        pytest.skip("this JAX takes no passes")
    cold.check(cold.job(SINE), [0], 1)
    for function, result, compiles in [("cosine", 1, 1), ("negate", 0, 1), ("cosine", 1, 0)]:
        cold.check(cold.job(f"FUNCTION = {function!r}{code}{SINE}"), [result], compiles)
        assert "package jax" not in cold.reason()  # it is the same, whatever the patch reaches
