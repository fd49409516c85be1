"""torch.compile on the CPU. Most graphs here are matrix products, which need no C++ compiler."""

import re
import signal
import sys
import textwrap

import pytest
from field_harness import cold, for_all, only, pytest_generate_tests  # noqa: F401
from harness import TESTS, wait_until

HEAD = """
import graph_probe, torch
from graph_probe import report

def times(x, n):
    return torch.addmm(x, x, EYE, beta=0, alpha=n)

def of_ones(x, n):
    # The same for a square of ones, where a trace may not read a global tensor.
    return torch.addmm(x, x, x, beta=0, alpha=n / 2)

EYE = torch.eye(2)
graph_probe.counts.clear()
"""
TRAIN = """
def model(w, x):
    return times(x, 2) @ w

w = torch.ones(2, 2, requires_grad=True)
y = torch.compile(model, options=OPTIONS)(w, torch.ones(ROWS, 2))
if BACKWARD:
    y.backward(torch.ones(ROWS, 2))
report([y[0, 0].item(), BACKWARD and w.grad[0, 0].item()])
"""
COLD_STEP = {"traces": 1, "graphs": 2}


@pytest.fixture
def job(cold):
    def run(program, *, host=None, before="", **env):
        """On a new host, unless `host` names one. Gives the program's reports."""
        hosts.append(cold.base / (host or f"host{len(hosts)}"))
        constants = "ROWS, OPTIONS, BACKWARD = 4, None, True\n"
        cold.write("job.py", HEAD + constants + before + "\n" + textwrap.dedent(program))
        done = cold.fork("import job", TORCHINDUCTOR_CACHE_DIR=hosts[-1], **env).finish()
        assert done.warnings == []
        return done.results[0] if len(done.results) == 1 else done.results

    hosts = []
    return run


@for_all
@only("inductor")
def test_a_training_step_is_warm_with_a_bundle_and_a_miss_says_why(job, cold):
    assert job(TRAIN) == [[4, 8], COLD_STEP]
    cold.cli("bundle", "all.kcb")
    host = {"KERNELCACHE_DIR": cold.base / "empty", "KERNELCACHE_READ_ONLY": cold.root / "all.kcb"}
    assert job(TRAIN, KERNELCACHE_ON_COMPILE="error", **host) == [[4, 8], {}]

    caught = "try:\n{}\nexcept Exception as error: report([type(error).__name__, error.reason])"
    for change, reason in [
        ("ROWS = 8", "input 0 was [4, 2], now [8, 2]"),
        ("OPTIONS = {'max_autotune': True}", "config max_autotune was False, now True"),
    ]:
        program = caught.format(textwrap.indent(TRAIN, "  "))
        found, work = job(program, before=change, KERNELCACHE_ON_COMPILE="error")
        assert (found, work) == (["CompileForbidden", reason], {"traces": 1})
    dsls = {row["dsl"]: row for row in cold.cli("stats", "--json").json()["compilers"]}
    assert dsls["dynamo"]["trace_ms"] > 0 == dsls["dynamo"]["compiled"]


@for_all
@only("inductor")
def test_each_set_of_shape_guards_is_kept(job, cold):
    program = """
        from torch._inductor import lowering
        original = lowering.lowerings[torch.ops.aten.addmm.default]

        def by_size(bias, x, y, **options):  # a guard of Inductor's, which Dynamo's graph lacks
            is_large = lowering.V.graph.sizevars.evaluate_expr(x.get_size()[0] > 10)
            return original(bias, x, y, beta=0, alpha=7 if is_large else 5)

        lowering.lowerings[torch.ops.aten.addmm.default] = by_size
        step = torch.compile(lambda x: times(x, 1), dynamic=True)
        report([step(torch.ones(rows, 2))[0, 0].item() for rows in ROWS])
    """
    assert job(program, before="ROWS = 4, 40") == [[5, 7], {"traces": 2, "graphs": 2}]
    assert "dynamic sizes were [4" in cold.reasons()
    assert job(program, before="ROWS = 50, 5") == [[7, 5], {}]


CUSTOM_OP = """
@torch.library.custom_op("mylib::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * {forward}

scale.register_fake(torch.empty_like)
scale.register_autograd(lambda ctx, grad: slope(grad))

library = torch.library.Library("mylib", "FRAGMENT")
library.define("shift(Tensor x) -> Tensor")
library.impl("shift", lambda x: of_ones(x, {composite}), "CompositeImplicitAutograd")

def slope(grad):
    return of_ones(grad, {backward})

x = torch.ones(2, 2, requires_grad=True)
y = torch.compile(lambda x: scale(x))(x)
y.backward(torch.ones(2, 2))
report([y[0, 0].item(), x.grad[0, 0].item()])
report(torch.compile(lambda x: torch.ops.mylib.shift(x))(torch.ones(2, 2))[0, 0].item())
"""


@for_all
@only("inductor")
def test_an_edited_custom_op_gives_the_new_result_though_torchs_folder_is_warm(job, cold):
    def results(**numbers):
        return job(CUSTOM_OP.format(**numbers), host="same")

    assert [found for found, _ in results(forward=2, backward=3, composite=4)] == [[2, 3], 4]
    assert results(forward=5, backward=3, composite=4) == [[[5, 3], {}], [4, {"traces": 1}]]
    edited = results(forward=5, backward=6, composite=7)
    assert edited == [[[5, 6], {"traces": 1, "graphs": 1}], [7, {"traces": 1, "graphs": 1}]]
    assert "custom op mylib::scale changed" in cold.reasons()


PLAIN = "import kernelcache; kernelcache.disable()"
SAVE = "open('mega', 'wb').write(torch.compiler.save_cache_artifacts()[0])"
LOAD = "torch.compiler.load_cache_artifacts(open('mega', 'rb').read())"


@only("inductor")
@pytest.mark.parametrize("program", [TRAIN, CUSTOM_OP.format(forward=2, backward=3, composite=4)])
def test_a_mega_cache_works_whoever_made_it(job, cold, program):
    job(program + SAVE, before=PLAIN)
    expected = job(program, before=f"{PLAIN}; {LOAD}")
    assert "graphs" not in str(expected) and "traces" not in str(expected)
    assert job(program, before=LOAD) == expected
    for _ in ("compiled", "from our hits"):
        job(program + SAVE)
        assert job(program, before=f"{PLAIN}; {LOAD}") == expected
        assert job(program, before=LOAD, KERNELCACHE_DIR=cold.base / _) == expected


@for_all
@only("inductor")
def test_what_torchs_folder_already_holds_is_used_but_not_stored(job):
    assert job(TRAIN, before=PLAIN, host="old")[1] == COLD_STEP
    assert job(TRAIN, host="old", KERNELCACHE_ON_COMPILE="error")[1] == {"traces": 1}
    assert job(TRAIN, host="old", KERNELCACHE_ON_COMPILE="error")[1] == {}
    assert job(TRAIN) == [[4, 8], COLD_STEP]


@only("inductor")
def test_a_bundle_from_a_host_with_a_warm_folder_is_whole(job, cold):
    cold.write("g++", WRAPPER).chmod(0o755)
    job(KERNEL, before=PLAIN, host="old")
    command = ("--", sys.executable, "main.py", "import job")
    cold.edit("job.py", PLAIN, "")
    cold.cli(
        "run", "--bundle", "a.kcb", *command, env={"TORCHINDUCTOR_CACHE_DIR": cold.base / "old"}
    )
    host = {"KERNELCACHE_DIR": cold.base / "empty", "KERNELCACHE_READ_ONLY": cold.root / "a.kcb"}
    assert job(KERNEL, **host) == [4, {}]


REMOTE = """
from torch._inductor import remote_cache
class Files(remote_cache.RemoteCacheBackend):
    def _get(self, key):
        path = pathlib.Path(key.replace("/", "_") + ".remote")
        return path.read_bytes() if path.exists() else None
    def _put(self, key, data):
        pathlib.Path(key.replace("/", "_") + ".remote").write_bytes(data)
import pathlib
remote_cache.RedisRemoteCache.backend_override_cls = Files
torch._inductor.config.fx_graph_remote_cache = True
torch._functorch.config.enable_remote_autograd_cache = True
"""


@only("inductor")
def test_the_users_remote_cache_is_filled_and_used(job, cold):
    assert job(TRAIN, before=REMOTE)[1] == COLD_STEP
    assert job(TRAIN, before=REMOTE + PLAIN)[1] == {}
    assert job(TRAIN, before=REMOTE, KERNELCACHE_DIR=cold.base / "empty")[1] == {}


@only("inductor")
def test_a_server_that_moves_torchs_folder_and_turns_its_remotes_off(job, cold):
    program = """
        import os, tempfile
        torch._inductor.config.fx_graph_remote_cache = False
        torch._functorch.config.enable_remote_autograd_cache = False
        for n in (2, 3):
            folder = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir="..")
            graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, y: (x @ y,) * n)(EYE, EYE)
            shapes = "from_example_inputs"
            made = torch._inductor.standalone_compile(graph, [EYE, EYE], dynamic_shapes=shapes)
            made.save(path=f"{folder}/saved", format="unpacked")
            load = torch._inductor.CompiledArtifact.load
            report(len(load(path=f"{folder}/saved", format="unpacked")(EYE, EYE)))
    """
    assert job(program) == [[n, {"traces": 1, "graphs": 1}] for n in (2, 3)]
    assert job(program) == [[2, {}], [3, {}]]


@only("inductor")
def test_a_job_killed_before_its_backward_pass_keeps_the_forward(job, cold):
    cold.write("job.py", HEAD + "ROWS, OPTIONS, BACKWARD = 4, None, False" + TRAIN)
    cold.write("hold", "")
    killed = cold.fork("import job; wait_while('hold')")
    wait_until(lambda: killed.so_far().results)
    killed.process.send_signal(signal.SIGKILL)
    forward_only = job(TRAIN, before="BACKWARD = False", KERNELCACHE_ON_COMPILE="error")
    assert forward_only == [[4, False], {"traces": 1}]
    assert job(TRAIN) == [[4, 8], {"traces": 1, "graphs": 1}]


@only("inductor")
def test_torchs_off_switches_and_recompile(job, cold):
    job(TRAIN, host="same")
    for switch in ("force_disable_caches = True", "fx_graph_cache = False"):
        for _ in range(2):
            assert job(TRAIN, before=f"torch._inductor.config.{switch}")[1] == COLD_STEP
        assert "torch's graph cache is off" in cold.reasons()
    assert job(TRAIN, host="same", KERNELCACHE_RECOMPILE=1)[1] == COLD_STEP


@only("inductor")
def test_graphs_inside_autograds_entry(job):
    bundled = "torch._functorch.config.bundled_autograd_cache = True"
    assert [job(TRAIN, before=bundled)[1] for _ in range(2)] == [COLD_STEP, {}]


SETTINGS = """
    torch._inductor.config.cpp.vec_isa_ok = True
    torch._inductor.config.cpp_cache_precompile_headers = False
    torch._inductor.config.cpp.cxx = (__import__("os").path.abspath("g++"),)
"""
# Despite `vec_isa_ok`, torch builds test programs for bf16, VNNI and AMX where the CPU has them.
UNCOUNTED_PROBES = """
    torch._inductor.cpu_vec_isa.valid_vec_isa_list()
    graph_probe.counts.clear()
"""
CALL = """
    report(torch.compile(lambda x: x * 3 + 1)(torch.ones(40))[0].item())
"""
KERNEL, KERNEL_ALONE = SETTINGS + CALL, SETTINGS + UNCOUNTED_PROBES + CALL
WRAPPER = '#!/bin/sh\nexec /usr/bin/g++ "$@"\n'


@for_all
@only("inductor")
def test_a_cpp_kernel_is_built_once(job, cold):
    cold.write("g++", WRAPPER).chmod(0o755)
    assert job(KERNEL_ALONE) == [4, {"traces": 1, "graphs": 1, "c++": 1}]
    assert job(KERNEL, KERNELCACHE_ON_COMPILE="error") == [4, {}]


@only("inductor")
def test_a_cpp_kernel_follows_its_compiler_and_cpu(job, cold):
    cold.write("g++", WRAPPER).chmod(0o755)
    job(KERNEL, before=PLAIN, host="same")
    assert job(KERNEL, host="same") == [4, {"traces": 1}]
    assert job(KERNEL_ALONE, host="same", KERNELCACHE_RECOMPILE=1)[1]["c++"] == 1
    cold.edit("g++", "g++ ", "g++ -O1 ")
    assert job(KERNEL_ALONE, host="same") == [4, {"c++": 1}]
    assert "compiler C++ changed" in cold.reasons()
    job(KERNEL, host="ours", KERNELCACHE_RECOMPILE=1)
    assert job(KERNEL, host="ours", ATEN_CPU_CAPABILITY="default")[1]["graphs"] == 1
    assert "CPU features was" in cold.reasons()


ADDS_A_HEADER = """
import subprocess
from torch._inductor import cpp_builder
run, start = subprocess.run, cpp_builder.run_compile_cmd
header = os.environ.get("HEADER")
def with_header(command, **options):
    return run([*command, "-include", header] if "-o" in command else command, **options)
"""
PATCHES = {
    "subprocess": "subprocess.run = with_header",
    "helper": "cpp_builder.run_compile_cmd = lambda c, cwd: start(f'{c} -include {header}', cwd)",
}


@only("inductor")
@pytest.mark.parametrize("patch", PATCHES)
def test_a_monkeypatch_that_changes_the_command_of_a_cpp_kernel_counts(cold, patch):
    def is_patched(code, host):
        cold.write("job.py", f"{HEAD}import os{ADDS_A_HEADER}{code}\n{textwrap.dedent(KERNEL)}")
        run = cold.job("import job", TORCHINDUCTOR_CACHE_DIR=cold.base / host, HEADER=header)
        return "shadowed" in run.stdout

    cold.write("g++", WRAPPER).chmod(0o755)
    header = cold.write("say.h", SHADOW.replace("#include_next <omp.h>", ""))
    runs = [("", "one"), (PATCHES[patch], "one"), ("", "one"), ("", "two")]
    assert [is_patched(*one) for one in runs] == [False, True, False, False]


# It takes the place of a header of torch's kernels.
SHADOW = """
#include_next <omp.h>
static struct Say { Say() { __builtin_printf("shadowed\\n"); } } say;
"""


@only("inductor")
@pytest.mark.parametrize("change", ["is gone", "is now set"])
def test_a_stale_library_in_torchs_folder_is_not_adopted(cold, change):
    def is_shadowed(**env):
        run = cold.job("import job", TORCHINDUCTOR_CACHE_DIR=cold.base / "same", **env)
        return "shadowed" in run.stdout

    # The compiler's wrapper names the folder, so that torch's command is the same throughout.
    flags = f"-I{cold.root}/own" * (change == "is gone")
    cold.write("g++", WRAPPER.replace("g++ ", f"g++ {flags} ")).chmod(0o755)
    cold.write("job.py", HEAD + textwrap.dedent(KERNEL))
    header = cold.write("own/omp.h", SHADOW)
    if change == "is gone":
        assert is_shadowed()
        header.unlink()
        assert not is_shadowed()
        assert "omp.h is gone" in cold.reasons()
    else:
        assert not is_shadowed()
        assert is_shadowed(CPATH=header.parent)
        assert "CPATH" in cold.reasons()
        assert not is_shadowed(KERNELCACHE_DIR=cold.base / "other")


@only("inductor")
def test_max_autotunes_timings_outlast_an_edit(job):
    program = """
        torch._inductor.config.freezing = torch._inductor.config.cpp.vec_isa_ok = True
        torch.set_num_threads(1)  # OpenMP hangs in a fork of a process that has used it
        layer = torch.nn.Linear(32, 32)
        with torch.no_grad():
            step = torch.compile(lambda x: (layer(x),) * ROWS, mode="max-autotune")
            report(len(step(torch.ones(16, 32))))
    """
    assert job(program, before="ROWS = 1")[1]["benchmarks"] > 0
    edited = job(program, before="ROWS = 2")
    assert (edited[0], edited[1]["graphs"], "benchmarks" in edited[1]) == (2, 1, False)


@only("inductor")
def test_the_timings_of_candidates_are_kept(job):
    program = """
        class Choice:
            layout = torch._inductor.ir.FixedLayout(torch.device("cpu"), torch.float32, [1])
            def __init__(self, name): self.hash_key = lambda: name

        choices, cache = [Choice("a"), Choice("b")], torch._inductor.codecache.PersistentCache()
        torch._inductor.config.max_autotune = True
        timed = lambda given: {one: ROWS + index for index, one in enumerate(given)}
        report([list(cache.lookup(choices, "mm", "2x2", one).values()) for one in (None, timed)])
    """
    assert job(program, before="ROWS = 1")[0] == [[], [1, 2]]
    assert job(program, before="ROWS = 7")[0] == [[1, 2], [1, 2]]


@only("inductor")
def test_a_kernels_winner_is_found_once(job):
    program = (TESTS / "programs/inductor_kernel.py").read_text()
    before = "__import__('sys').argv[1] = 'descent'"
    winner, work = job(program, before=before, FASTEST=64)
    assert winner == [64, 64] and work["benchmarks"] > 1
    assert job(program, before=before, FASTEST=0) == [winner, {}]


TIMINGS = """
from torch._inductor.fx_passes import pad_mm

class Choice:
    layout = torch._inductor.ir.FixedLayout(torch.device("cpu"), torch.float32, [1])
    def hash_key(self): return "choice"

fastest = int(os.environ["FASTEST"])
timed = lambda given: dict.fromkeys(given, fastest)
timings = codecache.PersistentCache().lookup([Choice()], "mm", "2x2", timed)
if (padding := pad_mm.get_cached_base_mm_benchmark_time("mm 8 7")) is None:
    pad_mm.set_cached_base_mm_benchmark_time("mm 8 7", padding := fastest)
graph_probe.report([*timings.values(), padding])
"""


@only("inductor")
def test_tunings_from_torchs_folder_are_used_but_only_timed_ones_reach_a_bundle(job, cold):
    def results(fastest, before="", **options):
        before += f"\nimport sys, torch._inductor.compile_fx; sys.argv[1] = 'choice {fastest}'"
        (winner, _), (others, _) = job(program, before=before, FASTEST=fastest, **options)
        return [winner[0] > 300, *others]

    program = (TESTS / "programs/inductor_kernel.py").read_text() + TIMINGS
    assert results(1, PLAIN, host="old") == results(1024, host="old") == [False, 1, 1]
    assert results(1025) == [True, 1025, 1025]
    cold.edit("job.py", "choice 1025", "bundled")
    old = {"TORCHINDUCTOR_CACHE_DIR": cold.base / "old", "KERNELCACHE_DIR": cold.base / "other"}
    command = ("--", sys.executable, "main.py", "import job")
    cold.cli("run", "--bundle", "a.kcb", *command, env=old | {"FASTEST": 1026})
    host = {"KERNELCACHE_DIR": cold.base / "empty", "KERNELCACHE_READ_ONLY": cold.root / "a.kcb"}
    assert results(2, **host) == [True, 1026, 1026]


@only("inductor")
def test_one_graph_of_a_mega_cache_is_used(job):
    program = "report(torch.compile(lambda x: of_ones(x, 3))(torch.ones(2, 2))[0, 0].item())\n"
    job(program + SAVE, before=PLAIN)
    assert job(program, before=LOAD) == [3, {}]


@only("inductor")
def test_the_decision_to_pad_and_the_inputs_of_a_gpu_graph(job, cold):
    """The parts of a GPU graph's compile that can be reached without one."""
    program = """
        import triton_probe
        from torch._inductor.fx_passes import pad_mm
        from kernelcache._adapters.inductor.beyond_key import host
        from kernelcache.adapter import Inputs

        triton_probe.no_gpu()
        earlier = pad_mm.get_cached_should_pad("mm 8 7")
        pad_mm.set_cached_should_pad("mm 8 7", False)
        host.add(inputs := Inputs(), "async_compile.triton('kernel', '')")
        torch._inductor.runtime.compile_tasks._set_triton_ptxas_path()
        same = inputs.changes()
        for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
            __import__("os").environ[name] = "/bin/true"
        report([earlier, same, str(inputs.changes())])
    """
    for earlier in (None, False):
        assert job(program)[0] == [earlier, None, "compiler ptxas changed"]


@only("inductor")
def test_a_function_that_is_compiled_ahead_of_its_call_hits_and_can_be_saved(job):
    program = """
        x = torch.ones(2, 2)
        step = torch.compile(of_ones, fullgraph=True).aot_compile(((x, ROWS), {}))
        step.save_compiled_function("saved")
        with open("saved", "rb") as file:
            report(torch.compiler.load_compiled_function(file)(x, ROWS)[0, 0].item())
    """
    compiled = {"traces": 1, "graphs": 1}
    found = [job(program, before=f"ROWS = {rows}") for rows in (4, 4, 6)]
    assert found == [[4, compiled], [4, {}], [6, compiled]]


KEYLESS = """
    import random

    torch._dynamo.allow_in_graph(of_ones)  # torch has no key for a graph that calls this
    random.seed(0)
    x = torch.ones(2, 2)
    step = torch.compile(lambda x: of_ones(x, ROWS), fullgraph=True).aot_compile(((x,), {}))
    report(step(x)[0, 0].item())
"""


@only("inductor")
def test_a_key_that_torch_draws_at_random_finds_no_other_graph(job, cold):
    """Servers seed the generator, so different graphs get the same number."""
    for rows, host in ((4, "first"), (6, "second"), (8, "second")):
        assert job(KEYLESS, before=f"ROWS = {rows}", host=host)[0] == rows
    assert "torch has no key for it" in cold.reasons()


@only("inductor")
def test_a_changed_graph_is_named_by_its_first_node_that_differs(job, cold):
    program = """
        def model(x):
            return times(times(times(x, 2), ROWS), ROWS + 1)

        report(torch.compile(model)(torch.ones(2, 2))[0, 0].item())
    """
    assert [job(program, before=f"ROWS = {rows}")[0] for rows in (3, 5)] == [24, 60]
    reasons = [one["reason"] for one in cold.events() if one["compiled"]]
    assert re.fullmatch(r"traced node \d+ was .*alpha = 3\), now .*alpha = 5\)", reasons[-1])


@only("inductor")
def test_a_trace_that_torch_starts_again_is_no_error(job, cold):
    program = """
        # Only the back end finds that this float must be a constant, and raises RestartAnalysis.
        report(torch.compile(times, dynamic=True)(torch.ones(3, 2), 2.5)[0, 0].item())
    """
    assert job(program) == [2.5, {"traces": 2, "graphs": 1}]
    result, work = job(program, KERNELCACHE_ON_COMPILE="error")
    assert (result, "graphs" in work) == (2.5, False)
    assert {one["outcome"] for one in cold.events()} == {"traced", "compiled", "disk_hit"}
    assert cold.failures() == []
