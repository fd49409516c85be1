"""`@triton.autotune`: right winners, parallel candidates, short benchmarks, several ranks."""

import json
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import triton_harness
from harness import is_running, needs, wait_until

from kernelcache._model.entry import Entry

project = triton_harness.project
pytestmark = needs("triton")

HEAD = """
    from tuning_probe import *
    SIZES = list(map(int, os.environ.get("SIZES", "16 32 64").split()))
"""
FILL = (
    HEAD
    + """
    @triton.autotune(blocks(*SIZES), key=["n"])
    @triton.jit
    def fill(out, n, VALUE: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK * VALUE != 64, "too wide")
        tl.store(out + tl.arange(0, BLOCK), VALUE)

    if __name__ == "__main__":
        for value in sys.argv[1:] or [3]:
            fill[(1,)](Pointer(), int(os.environ.get("N", 64)), int(value))
            outcome(fill)
"""
)
SIX = {"SIZES": "2 4 8 16 32 64"}


@pytest.fixture
def fill(project):
    project.program(FILL)
    return project


def stored(project, codec):
    entries = [Entry(path.read_bytes()) for path in project.entries()]
    return [entry for entry in entries if entry.header.codec == codec]


def reasons(project):
    return [event["reason"] for event in project.events() if event["op"].startswith("tuning of")]


def with_ptxas(project, script):
    """`script` runs before the real one, with the PTX's path in $ptx."""
    real = f"{Path(find_spec('triton').origin).parent}/backends/nvidia/bin/ptxas"
    find = 'for ptx; do case $ptx in *.ptx) break;; esac; done\n[ -f "$ptx" ] &&'
    path = project.write("ptxas", f'#!/bin/sh\n{find} {{ {script}\n}}\nexec {real} "$@"\n')
    path.chmod(0o755)
    project.env["TRITON_PTXAS_PATH"] = project.env["TRITON_PTXAS_BLACKWELL_PATH"] = str(path)


def test_a_winner_that_does_not_fit_is_never_raised(project):
    project.program(
        HEAD,
        """
        from triton.tools.tensor_descriptor import TensorDescriptor
        gpu.shared_memory, DEPTH = 48 << 10, int(sys.argv[1])

        def shape(given):
            given["a"].block_shape = [given["BLOCK"], 64]

        @triton.autotune(blocks(32, 256, pre_hook=shape), key=[])
        @triton.jit
        def copy(a, BLOCK: tl.constexpr):
            a.store([0, 0], a.load([BLOCK, 0]))

        @triton.jit
        def turn(out, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
            rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, 16)[None, :]
            a = tl.load(out + rows * DEPTH + tl.arange(0, DEPTH)[None, :])
            b = tl.load(out + tl.arange(0, DEPTH)[:, None] * 16 + columns)
            tl.store(out + rows * 16 + columns, tl.dot(a, b))

        base = Pointer(tl.float16 if DEPTH == 16 else tl.float32)
        base.element_size = lambda: base.dtype.itemsize
        copy[(1,)](TensorDescriptor(base, [512, 64], [64, 1], [1, 64]))
        outcome(copy)

        tuned = triton.autotune(blocks(32, 256), key=[])
        below = tuned(triton.heuristics({"DEPTH": lambda given: DEPTH})(turn))
        below[(1,)](Pointer(tl.float16))
        outcome(below)
        outside_the_key = tuned(turn)
        outside_the_key[(1,)](Pointer(tl.float16), DEPTH)
        outcome(outside_the_key)
        """,
    )
    assert project.run("main.py", 16).results == [[256, [32, 256]]] * 3
    wide = project.run("main.py", 128)
    assert (wide.results, wide.warnings) == ([[32, [32]]] * 3, [])
    said = reasons(project)[3:]
    assert said[0] == "argument a was descriptor of fp16, now descriptor of fp32"
    assert said[1] == "heuristic DEPTH changed"
    assert project.run("main.py", 16).results == [[256, []]] * 3


@pytest.mark.slow
def test_a_stored_winner_that_stops_loading_is_replaced(fill):
    fill.edit("main.py", "blocks(*SIZES)", "blocks(16, 32) + blocks(64, num_warps=8)")
    assert fill.run().result == [64, [16, 32, 64]]
    assert [fill.run(env={"MAX_THREADS": 128}).result for _ in "ab"] == [[32, [16, 32]], [32, []]]
    assert reasons(fill)[2].startswith("the stored winner failed (OutOfResources")


def test_a_constexpr_outside_the_key_and_a_longer_or_shorter_list(fill):
    assert fill.run("main.py", 3, 5).results == [[64, [16, 32, 64]], [64, []]]
    swapped = fill.run("main.py", 5, 3)
    assert (swapped.results, swapped.compiles) == ([[64, []]] * 2, 0)
    longer = fill.run(env={"SIZES": "8 16 32 64"})
    assert (longer.result, longer.compiles) == ([64, [8, 64]], 1)
    shorter = fill.run(env={"SIZES": "64 8"})
    assert (shorter.result, shorter.compiles) == ([64, []], 0)
    assert fill.run(env={"SIZES": "8 16"}).result == [16, [8, 16]]


def test_a_candidate_that_fails_by_its_own_code_is_remembered(fill):
    fill.cli("run", "--compile-only", "--record", "k.jsonl", "--", "python", "main.py", 1)
    strict = {"KERNELCACHE_ON_COMPILE": "error"}
    assert fill.run("main.py", 1, env=strict).result == [32, [16, 32]]

    (tuning,) = stored(fill, "tuning")
    table = json.loads(tuning.payload("candidates"))
    kernels = {entry.header.address.digest for entry in stored(fill, "triton")} - {""}
    assert table["winner"] == 1 and {one["entry"] for one in table["candidates"][:2]} <= kernels
    assert [one["ms"] for one in table["candidates"]] == [1 / 16, 1 / 32, None]
    assert table["candidates"][2]["config"].startswith("BLOCK: 64, num_warps: 4")
    assert table["candidates"][2]["failure"].endswith("too wide")

    elsewhere = {"KERNELCACHE_DIR": fill.base / "elsewhere"}
    fill.cli("precompile", "-j", 1, "k.jsonl", env=elsewhere)
    assert fill.run("main.py", 1, env=strict | elsewhere).result == [32, [16, 32]]


@pytest.mark.parametrize(
    ("fault", "compiles_again"),
    [
        ("kill -9 $$", 1),
        pytest.param(
            "echo 'ptxas error : No space left on device' >&2; exit 255", 1, marks=pytest.mark.slow
        ),
        ("echo 'ptxas error   : Entry function uses too much shared data' >&2; exit 255", 0),
    ],
)
def test_a_candidate_that_the_host_let_down_is_tried_again(fill, fault, compiles_again):
    fill.edit("main.py", "blocks(*SIZES)", "blocks(16, 32) + blocks(64, num_warps=2)")
    with_ptxas(fill, f'[ -z "$FAULT" ] || ! grep -q "reqntid 64" $ptx || {{ {fault}; }}')
    assert fill.run(env={"FAULT": 1}).result == [32, [16, 32]]
    later = fill.run()
    assert later.compiles == compiles_again
    assert later.result == ([64, [32, 64]] if compiles_again else [32, []])


@pytest.mark.dsl
def test_threads_and_forks_make_the_same_bytes_and_the_same_errors_as_one_core(fill):
    fill.edit(
        "main.py",
        "if __name__",
        "during_compile.append(lambda: os.write(1, b'%d\\n' % os.getpid()))\nif __name__",
    )
    made, errors, compilers = [], [], []
    for jobs in (1, 3, 6):
        fill.cache = fill.base / f"cache-{jobs}"
        env = SIX | {"KERNELCACHE_DIR": fill.cache, "KERNELCACHE_JOBS": jobs}
        run = fill.run("main.py", 1, env=env)
        assert (run.result, run.compiles) == ([32, [2, 4, 8, 16, 32]], 5)
        assert run.stderr.rindex("@compile") < run.stderr.index("@timed")
        compilers.append(len({word for word in run.stdout.split("\n") if word.isdecimal()}))
        made.append(
            {e.header.address: e.payload("files") for e in stored(fill, "triton") if "files" in e}
        )
        assert len(stored(fill, "failure")) == 1
        broken = fill.run(env=env | {"SIZES": "2 4 8 24 32 64"} | {"N": 1}, check=False)
        error = broken.stderr.rpartition("triton.compiler.errors.")[2]
        errors.append(error.partition("nanobind: leaked")[0])  # Triton 3.9 says so at the exit
    assert made[0] == made[1] == made[2] and len(made[0]) == 5
    assert errors[0] == errors[1] == errors[2] and "power of 2" in errors[0]
    assert compilers == [1, 1, 5]


@pytest.mark.slow
def test_ctrl_c_ends_the_compilers_and_stores_no_failure(fill):
    with_ptxas(fill, "echo $$ $PPID >> pids; exec sleep 90")
    pids = fill.write("pids", "")
    job = fill.start(env=SIX | {"KERNELCACHE_JOBS": 6}, start_new_session=True)
    wait_until(lambda: pids.read_text().count("\n") == 6)
    os.killpg(job.process.pid, signal.SIGINT)
    run = job.finish(check=False, timeout=60)
    assert (run.stderr.splitlines()[-1], run.stdout) == ("KeyboardInterrupt", "")
    wait_until(lambda: not any(map(is_running, pids.read_text().split())), timeout=5)
    assert stored(fill, "failure") == []


def test_only_close_candidates_are_timed_in_full(project):
    project.program(
        HEAD,
        """
        # In a brief run, the true winner 16 looks a tenth slower than 8.
        TIMES = {2: 3.0, 4: 1.5, 8: 1.02, 16: 1.0}
        gpu.clock = lambda block, rep: TIMES[block] * (1.12 if block == 16 and rep < 100 else 1)

        @triton.jit
        def fill(out, n, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), 1)

        def tune(n, **options):
            out, zeroed = Pointer(), []
            out.zero_ = lambda: zeroed.append(len(launched))
            del launched[:], timed[:]
            tuner = triton.autotune(blocks(*TIMES), ["n"], reset_to_zero=["out"], **options)(fill)
            tuner[(1,)](out, n)
            assert zeroed == list(range(len(launched))), "before every launch"
            report([launched[-1], [block for block, rep in timed if rep == 100], len(timed)])

        tune(16)
        tune(32, do_bench=gpu.benchmark)
        os.environ["KERNELCACHE_FULL_TUNING"] = "1"
        tune(48)
        """,
    )
    assert project.run().results == [[16, [8, 16], 6], *[[16, [2, 4, 8, 16], 4]] * 2]


@pytest.mark.dsl
def test_compile_only_mode_stores_every_candidate_and_warns_of_an_unusual_error(
    fill,
):
    fill.edit("main.py", 'if __name__ == "__main__":', "with kernelcache.compile_only_mode():")
    fill.edit("main.py", "outcome(fill)", "")
    run = fill.run()
    assert (run.compiles, len(stored(fill, "triton")), run.warnings) == (3, 3, [])
    fill.edit("main.py", "tl.arange(0, BLOCK)", "tl.arange(0, BLOCK + BLOCK // 64)")
    (warning,) = fill.run().warnings
    assert "a candidate of main.fill did not compile (CompilationError" in warning


RANKS = (
    HEAD
    + """
    RANK = os.environ.get("RANK")

    @triton.autotune(blocks(16, 32), key=[], reset_to_zero=["flag"])
    @triton.jit
    def exchange(flag, WAITS: tl.constexpr, BLOCK: tl.constexpr):
        if BLOCK == WAITS:
            while tl.atomic_add(flag, 0, scope="sys") == 0:
                pass
        tl.store(flag + tl.arange(0, BLOCK), 1)

    def launcher(src, metadata, plain=gpu.launcher_cls):
        def launch(*args):
            plain(src, metadata)()
            if RANK and launched[-1] == int(sys.argv[1]):  # as its spin on the flag would
                touch(f"{RANK}-{len(launched)}")
                wait_for(*(f"{rank}-{len(launched)}" for rank in "01"))
        return launch

    gpu.launcher_cls = launcher
    flag = Pointer(tl.int32)
    flag.zero_ = lambda: None
    exchange[(1,)](flag, int(sys.argv[1]))
    outcome(exchange)
"""
)


def test_ranks_reuse_a_winner_unless_some_candidate_may_wait(project):
    project.program(RANKS)
    rank = {"RANK": 0, "WORLD_SIZE": 2}
    assert project.run("main.py", 0, env=rank).result == [32, [16, 32]]
    warm = project.run("main.py", 0, env=rank | {"KERNELCACHE_ON_COMPILE": "error"})
    assert (warm.result, warm.compiles) == ([32, []], 0)

    # Only the loser waits. One rank has its tuning stored, and that of the call above.
    assert project.run("main.py", 16).result == [32, []]
    project.run("main.py", 16, env={"KERNELCACHE_RECOMPILE": 1})
    cold = {"RANK": 1, "WORLD_SIZE": 2, "KERNELCACHE_DIR": project.base / "cold"}
    ranks = [project.start("main.py", 16, env=env) for env in (rank, cold)]
    assert [one.finish(timeout=200).result for one in ranks] == [[32, [16, 32]]] * 2
    assert "may wait for another rank: it has an atomic of the scope sys" in reasons(project)[-1]


@pytest.mark.dsl
def test_the_signs_of_waiting_in_a_kernels_ir(project):
    bodies = {
        "tl.store(p, libdevice.erf(tl.sum(tl.load(p + tl.arange(0, 16)).to(tl.float32))))": "",
        "tl.atomic_add(p, 1)": "",
        "while n > 0: n -= tl.sum(tl.load(p + tl.arange(0, 16))) * 0 + 1": "",
        "tl.store(p, asm('mov.b32 $0, $1;', '=r,r', [n], tl.int32, True, 1))": "",
        "tl.atomic_xchg(p, 1, scope='sys')": "sys",
        "while tl.atomic_cas(p, 0, 1) == 1: pass": "spin",
        "while n > 0: n = tl.load(p)": "spin",
        "while n > 0: n = tl.max(tl.load(p + tl.arange(0, 16), volatile=True))": "spin",
        "tl.store(p, asm('ld.global.b32 $0, [$1];', '=r,l', [p], tl.int32, True, 1))": "inline_asm",
        "asm('mov.b32 $0, $1;', '=r,r', [n], tl.int32, False, 1)": "inline_asm",
        "tl.store(n.to(tl.int64).to(tl.pointer_type(tl.int32)), 1)": "int_to_ptr",
    }
    kernels = "".join(
        f"@check\n@triton.jit\ndef kernel{index}(p, n):\n    {body}\n    tl.store(p + 1, n)\n"
        for index, body in enumerate(bodies)
    )
    project.program(
        """
        from triton.language import inline_asm_elementwise as asm
        from triton.language.extra import libdevice
        from kernelcache._adapters.triton.waits import why_may_wait
        no_gpu()
        check = lambda kernel: report(why_may_wait(kernel.warmup(Pointer(tl.int32), 7, grid=(1,))))
        """,
        kernels,
    )
    for (body, sign), why in zip(bodies.items(), project.run().results, strict=True):
        assert sign in why and bool(sign) == bool(why), body


@pytest.mark.dsl
@pytest.mark.slow
def test_the_launchers_stub_is_built_beside_the_kernels_and_ahead_of_the_job(fill):
    """Triton 3.6 has one for each signature. An empty library stands in for the driver's."""
    names = "cuGetErrorString cuCtxGetCurrent cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent"
    names += " cuFuncSetAttribute cuPointerGetAttribute"
    no_gpu = "int cuDeviceGetCount(int *count) { return *count = 0; }"
    fill.write("empty.c", no_gpu + "".join(f"void {name}() {{}}" for name in names.split()))
    cc = fill.write("cc", '#!/bin/sh\necho stub >> log\nexec gcc "$@"\n')
    cc.chmod(0o755)
    fill.spawn("gcc", "-shared", "empty.c", "-o", "libcuda.so.1").finish()
    (fill.root / "libcuda.so").symlink_to("libcuda.so.1")  # for Triton 3.5
    fill.env |= SIX | {"CC": str(cc), "TRITON_LIBCUDA_PATH": str(fill.root)}
    fill.env |= {"LD_LIBRARY_PATH": str(fill.root), "KERNELCACHE_JOBS": "6"}
    log = fill.write("log", "")
    real = """
    from triton.backends.nvidia import driver
    if not hasattr(driver, "make_launcher"):
        sys.exit(report("no stubs"))
    driver.CudaLauncher.__call__ = lambda self, *args: launched.append(args[-1])
    gpu.launcher_cls, lines = driver.CudaLauncher, lambda: open("log").read().split()
    during_compile.append(lambda: print(os.getpid()))
    while len(lines()) < int(os.environ.get("WAIT", 0)):
        time.sleep(0.01)
    """
    fill.edit("main.py", "    for value in", f"{real}for value in")
    cold = fill.cli("run", "--record", "k.jsonl", "--", "python", "main.py")
    if cold.result != "no stubs":
        assert (cold.result[0], log.read_text(), cold.warnings) == (64, "stub\n", [])
        assert len({line for line in cold.stdout.split("\n") if line.isdecimal()}) == 6
        stub, *_ = (event for event in fill.events() if event["op"] == "triton.launcher")
        assert stub["time"] - stub["wall_ms"] / 1e3 < fill.events()[0]["time"]
        env = {"KERNELCACHE_DIR": fill.base / "new", "WAIT": 2, "KERNELCACHE_JOBS": 1}
        ahead = fill.cli("run", "--ahead", "k.jsonl", "--", "python", "main.py", env=env)
        assert ahead.result[0] == 64 and ahead.compiles < 6


@pytest.mark.gpu
def test_forks_beside_cuda_give_a_right_winner_that_ranks_reuse(project):
    project.env["WITH_TORCH"], project.env["KERNELCACHE_JOBS"] = "1", "6"
    project.program(
        """
        import torch
        from programs.tuning_kernels import matmul

        during_compile.append(lambda: print("pid", os.getpid()))
        tiles = [(32, 32), (32, 64), (64, 64), (64, 128), (128, 128)]
        configs = [triton.Config({"BM": m, "BN": n, "BK": 32}) for m, n in tiles]
        too_large = triton.Config({"BM": 128, "BN": 128, "BK": 256}, num_warps=8, num_stages=4)
        tuned = triton.autotune([*configs, too_large], key=["size"])(matmul)
        a, b, c = torch.randn(3, 1024, 1024, device="cuda", dtype=torch.float16)
        tuned[lambda given: (1024 // given["BM"], 1024 // given["BN"])](a, b, c, 1024, 0)
        torch.testing.assert_close(c, a @ b, atol=0.1, rtol=0.01)
        report([str(tuned.best_config), tuned.bench_time > 0])
        """
    )
    cold, rank = project.run(), project.run(env={"RANK": 0, "WORLD_SIZE": 8})
    assert (cold.compiles, cold.result[1], cold.warnings) == (6, True, [])
    assert len({line for line in cold.stdout.splitlines() if line.startswith("pid")}) > 1
    assert (rank.compiles, rank.result) == (0, [cold.result[0], False])
    (tuning,) = stored(project, "tuning")
    assert "OutOfResources" in json.loads(tuning.payload("candidates"))["candidates"][5]["failure"]
    assert [e["compiled"] for e in project.events() if e["op"] == "triton.launcher"].count(True) < 2
