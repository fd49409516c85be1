"""Record what a job needs, and compile it elsewhere."""

import json
import shutil
import socket
import sys

import pytest
from cute_programs import cute_project
from harness import HAS_GPU, TESTS, needs, wait_until

import kernelcache

KERNELS = """
import dataclasses, os, signal, time
import kernelcache

@dataclasses.dataclass(frozen=True)
class Tile:
    m: int

@kernelcache.jit_cache
def build(what, tile=None):
    with open("compiles.log", "a") as log:
        log.write(f"{what} {os.getpid()} {os.getppid()}\\n")
    if os.path.exists("hostile"):
        if what == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if what == "fail":
            raise ValueError("bad tile")
    while os.path.exists(f"hold-{what}"):
        time.sleep(0.01)
    return repr((what, tile, 1)).encode()
"""
MAIN = """
import multiprocessing, sys
import kernelcache, probe
from kernels import Tile, build

@kernelcache.jit_cache
def local(n):
    return build("local") * n

def closure(k):
    return kernelcache.jit_cache(lambda: bytes(k))

if __name__ == "__main__":
    exec(sys.argv[1])
"""
FORBID = {"KERNELCACHE_ON_COMPILE": "error"}


@pytest.fixture
def job(project):
    project.write("kernels.py", KERNELS)
    project.write("main.py", MAIN)
    project.env["KERNELCACHE_TARGET"] = "sm_90a"
    return project


def compiles(project):
    log = project.root / "compiles.log"
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def record(project, *args, flags=(), **options):
    """And then forget that it ran."""
    command = ["run", "--record", "kernels.jsonl", *flags, "--", sys.executable, *args]
    run = project.cli(*command, **options)
    shutil.rmtree(project.cache)
    (project.root / "compiles.log").unlink(missing_ok=True)
    return run


def precompile(project, *flags, **options):
    run = project.cli("precompile", "kernels.jsonl", "--json", *flags, check=False, **options)
    assert run.stdout, run.stderr
    return run, run.json()


def counts(report):
    return [report[status] for status in ("compiled", "cached", "failed", "skipped")]


def test_a_replay_of_todays_source_yields_the_entries_that_the_job_wants(job):
    calls = "build(1), build(1.0), build(what=1), build((1,), Tile(2)), local(2)"
    others = "multiprocessing.Process(target=build, args=[1]).start(); closure(1)(); build(len)"
    record(job, "main.py", f"{calls}; {others}; build(lambda: 0); build('/etc/hosts')")
    text = (job.root / "kernels.jsonl").read_text()
    assert (len(text.splitlines()), str(job.base) in text, "/etc" in text) == (9, False, False)
    job.edit("kernels.py", "tile, 1)", "tile, 2)")
    run, report = precompile(job, "-j", 1, env={"KERNELCACHE_TARGET": None})
    assert (run.status, report["compiled"] + report["cached"], counts(report)[2:]) == (0, 6, [0, 3])
    assert len({row[-2] for row in compiles(job)}) == 1
    job.run("main.py", calls, env=FORBID)
    assert counts(precompile(job)[1]) == [0, 6, 0, 3]
    table = job.cli("precompile", "kernels.jsonl").stdout
    assert "skipped: main.closure.<lambda>(): no module has it" in table
    assert "0 compiled, 6 cached, 0 failed, 3 skipped" in table


def test_a_slip_inside_a_request_is_a_bad_line(job):
    record(job, "main.py", "build((1, 0.5))")
    line = (job.root / "kernels.jsonl").read_text()
    slips = [('"tuple"', '"Tuple"'), ('"0.5"', '"half"'), ('"jit_cache"', '"jit-cache"')]
    lines = [line, *(line.replace(*slip) for slip in slips), line.replace("jit_cache", "other")]
    job.write("kernels.jsonl", "".join(lines))
    run, report = precompile(job, "-j", 1)
    assert (run.status, counts(report), report["bad_lines"]) == (1, [1, 0, 0, 1], 3)
    assert [warning.split()[3] for warning in run.warnings] == ["2", "3", "4"]
    assert "'Tuple' is no kind of value" in run.warnings[0]


def test_a_script_without_a_guard_is_not_run(job):
    job.edit("main.py", 'if __name__ == "__main__":', "if True:")
    record(job, "main.py", "local(1)")
    (skipped,) = [k for k in precompile(job)[1]["kernels"] if k["status"] == "skipped"]
    assert "guard" in skipped["reason"]


def test_a_script_whose_name_has_a_dot_is_skipped(job):
    job.write("main.v2.py", MAIN)
    record(job, "main.v2.py", "local(1)")
    run, report = precompile(job)
    assert (run.status, counts(report)) == (0, [1, 0, 0, 1])
    assert "rename it" in report["kernels"][0]["reason"]


def test_untidy_recordings_merge_and_bad_lines_are_named(job):
    fixture = (TESTS / "fixtures/recording-v1.jsonl").read_bytes()
    line = json.loads(fixture.splitlines()[0])
    uncached = line | {"request": line["request"] | {"function": "os:system"}}
    sly = line | {"request": line["request"] | {"args": ["tuple", ["number", "os:mkdir", "made"]]}}
    bad = [
        b'{"version":1,"kind":',
        b"[]",
        b'{"version":2}',
        *(json.dumps(x).encode() for x in (uncached, sly)),
    ]
    windows = b"\xef\xbb\xbf" + fixture.replace(b"\n", b"\r\n\r\n")
    (job.root / "kernels.jsonl").write_bytes(windows * 2 + b"\n".join(bad))
    run, report = precompile(job)
    assert (run.status, counts(report), report["bad_lines"]) == (1, [1, 0, 0, 3], 3)
    assert [warning.split()[3] for warning in run.warnings] == ["9", "10", "11"]
    assert not (job.root / "made").exists()
    job.run("main.py", "build((1, 0.5))", env=FORBID)


def test_a_failure_a_crash_and_a_hang_each_cost_one_kernel_and_the_longest_goes_first(job):
    record(job, "main.py", "[build(what) for what in ('short', 'fail', 'crash', 'hang', 'long')]")
    path = job.root / "kernels.jsonl"
    lines = [
        json.loads(line) | {"cost_ms": n} for n, line in enumerate(path.read_text().splitlines())
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    job.write("hostile", ""), job.write("hold-hang", "")
    run, report = precompile(job, "-j", 1, "--timeout", "5s")
    assert [row[0] for row in compiles(job)] == ["long", "hang", "crash", "fail", "short"]
    assert (run.status, counts(report)) == (1, [2, 0, 3, 0])
    assert [kernel["reason"] for kernel in report["kernels"][1:4]] == [
        "it took more than 5 s",
        "its worker crashed (segmentation fault)",
        "ValueError: bad tile",
    ]
    assert [kernel["key"] for kernel in report["kernels"][1:3]] == ['"hang"', '"crash"']
    assert "raise --timeout" in run.stderr


def test_a_mistake_at_replay_is_told_with_its_remedy(job):
    record(job, "main.py", "build(1)")
    job.write("empty.jsonl", "")
    for args, options, status, remedy in [
        (["main.py"], {}, 1, "main.py is not a recording. Make one with"),
        (["empty.jsonl"], {}, 0, "its job asked for no kernel"),
        (["project/kernels.jsonl"], {"cwd": job.base}, 1, "folder where the job was recorded"),
        (["kernels.jsonl"], {"env": {"KERNELCACHE_DIR": "/proc/none"}}, 1, "a writable folder"),
        (["kernels.jsonl", "--target", "sm_90"], {}, 0, "Use --target sm_90a"),
    ]:
        run = job.cli("precompile", *args, check=False, **options)
        assert (run.status, remedy in run.stderr) == (status, True), run


def test_the_workers_warnings_are_repeated_once(job):
    record(job, "main.py", "build(1), build(2)")
    job.edit("kernels.py", "jit_cache\n", "jit_cache(sources=['gone.cu'])\n")
    (warning,) = precompile(job, "-j", 2)[0].warnings
    assert "gone.cu, which does not exist" in warning


def test_other_targets_get_a_warning_and_go_into_the_bundle(job):
    record(job, "main.py", "build(1)")
    job.run("main.py", "build('not recorded')")
    run, report = precompile(
        job, "--target", "sm_90a", "--target", "sm_100a", "--bundle", "all.kcb"
    )
    assert (counts(report), ["sm_100a" in warning for warning in run.warnings]) == (
        [2, 0, 0, 0],
        [True],
    )
    shutil.rmtree(job.cache)
    job.env |= FORBID | {"KERNELCACHE_READ_ONLY": "all.kcb"}
    job.run("main.py", "build(1)", env={"KERNELCACHE_TARGET": "sm_100a"})
    assert job.run("main.py", "build('not recorded')", check=False).status == 1


def test_a_bundle_that_would_lack_a_kernel_is_written_only_on_request(job):
    record(job, "main.py", "build(1), closure(2)()")
    run, _ = precompile(job, "--bundle", "job.bundle")
    assert run.status == 1 and not (job.root / "job.bundle").exists()
    assert "would lack main.closure.<lambda>, which" in run.stderr and "--partial" in run.stderr
    assert precompile(job, "--bundle", "job.bundle", "--partial")[0].status == 0
    shutil.rmtree(job.cache)
    job.run("main.py", "build(1)", env=FORBID | {"KERNELCACHE_READ_ONLY": "job.bundle"})


@needs("jax")
@pytest.mark.slow
def test_a_recording_of_jax_gives_no_empty_bundle(job):
    job.write("arrays.py", "import jax; jax.jit(lambda x: x + 1)(1.0)")
    job.env |= {"JAX_PLATFORMS": "cpu", "KERNELCACHE_TARGET": None}
    record(job, "arrays.py")
    run, _ = precompile(job, "--bundle", "job.bundle")
    assert run.status == 1 and "lambda" in run.stderr and not (job.root / "job.bundle").exists()


@pytest.mark.parametrize("executor", ["None", "ThreadPoolExecutor(2)", "ProcessPoolExecutor(2)"])
def test_a_sweep_in_code(executor, job):
    job.write("hostile", "")
    sweep = f"""if True:
        from concurrent.futures import *
        kernelcache.configure(dir="configured")
        build(1)
        items = [1, (2, Tile(3)), dict(what=4), "crash", object()]
        probe.report([result.status for result in kernelcache.precompile(build, items, {executor})])
        with kernelcache.no_compile():
            build(2, Tile(3)), build(4)
    """
    assert job.run("main.py", sweep, env={"TMPDIR": job.base}).result == [
        "cached",
        "compiled",
        "compiled",
        "failed",
        "skipped",
    ]
    assert not list(job.base.glob("kernelcache-farm-*"))


def test_common_slips_in_code_say_what_to_write():
    class Codec:
        def encode(self, result): ...
        def decode(self, data): ...

    with pytest.raises(TypeError, match=r"write codec=Codec\(\)"):
        kernelcache.jit_cache(len, codec=Codec)
    with pytest.raises(TypeError, match=r"compile_and_cache\(key, lambda"):
        kernelcache.compile_and_cache("key", b"compiled already")
    with pytest.raises(TypeError, match="Executor, not 4"):
        kernelcache.precompile(kernelcache.jit_cache(lambda n: b""), [1], 4)


def dask_farm(job, *folders):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    quiet = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    job.start("-m", "distributed.cli.dask_scheduler", "--port", port, *quiet)
    address = f"tcp://127.0.0.1:{port}"
    command = ("-m", "distributed.cli.dask_worker", address, "--nthreads", 1, "--no-nanny", *quiet)
    env = {"KERNELCACHE_DIR": "/proc/none", "TMPDIR": job.base}
    workers = [job.start(*command, cwd=folder, env=env) for folder in folders]
    wait_until(lambda: all("Registered to" in worker.so_far().stderr for worker in workers))
    return address, workers


@needs("distributed")
@pytest.mark.slow
def test_a_dask_farm_loses_nothing_with_a_worker_and_reports_other_source(job):
    calls = "[build(n) for n in range(8)]"
    record(job, "main.py", calls)
    address, workers = dask_farm(job, job.root, job.root)
    hold = job.write("hold-3", "")
    running = job.start(
        "-m", "kernelcache", "precompile", "kernels.jsonl", "--json", "--dask", address
    )
    wait_until(lambda: any(row[0] == "3" for row in compiles(job)))
    (parent,) = [int(row[2]) for row in compiles(job) if row[0] == "3"]
    next(worker for worker in workers if worker.process.pid == parent).stop()
    hold.unlink()
    assert counts(running.finish().json()) == [8, 0, 0, 0]
    job.run("main.py", calls, env=FORBID)

    job.root = shutil.copytree(job.root, job.base / "newer")
    job.edit("kernels.py", "tile, 1)", "tile, 2)")
    run, report = precompile(job, "--dask", address)
    assert (run.status, counts(report)) == (1, [0, 0, 8, 0])
    assert "other source or another compiler" in report["kernels"][0]["reason"]
    assert "kernels.py changed" in report["kernels"][0]["reason"]
    assert job.run("main.py", "probe.report(build(0))").result == "(0, None, 2)"


@pytest.mark.dsl
@needs("cutlass")
def test_compile_only_launches_nothing_and_fills_the_cache(project):
    main = """
        from scale import *
        x = numpy.ones(1, numpy.float32)
        cute.compile(scale, vector(), 1, options=FFI)(x)
        scale(dynamic(x), 2)
        probe.report(float(x[0]))
    """
    cute_project(project, main)
    flags = ("--compile-only", "--target", "sm_90a", "--record", "kernels.jsonl")
    idle = project.cli("run", *flags, "--", sys.executable, "main.py", env={"CUTE_DSL_ARCH": None})
    real = project.run_cached(env=FORBID | {"KERNELCACHE_TARGET": "sm_90a"})
    assert (idle.result, idle.compiles, real.result) == (1, 2, 8)
    assert "--compile-only" in precompile(project)[1]["kernels"][0]["reason"]


@pytest.mark.parametrize(
    "dsl",
    [
        pytest.param("cute", marks=[needs("quack"), pytest.mark.dsl, pytest.mark.slow]),
        pytest.param("triton", marks=[needs("triton"), pytest.mark.dsl]),
        pytest.param("tilelang", marks=[needs("tilelang"), pytest.mark.slow]),
    ],
)
def test_record_precompile_with_the_gpu_hidden_and_run_without_a_compile(dsl, project):
    for program in (TESTS / "programs").glob("story*.py"):
        shutil.copy(program, project.root)
    flags = () if HAS_GPU else ("--compile-only", "--target", "sm_90a")
    record(project, "story.py", dsl, flags=flags)
    run, report = precompile(project)
    assert (run.status, report["compiled"] > 0, report["failed"]) == (0, True, 0), report
    before = len(project.events())
    run = project.cli("run", *flags, "--", sys.executable, "story.py", dsl, env=FORBID)
    assert (run.result[dsl] < 1e-2, run.compiles, run.warnings) == (True, 0, [])
    assert dsl != "cute" or not any(event["trace_ms"] for event in project.events()[before:])


def test_a_tuning_is_neither_replayed_nor_listed_as_skipped(job):
    line = {"version": 1, "kind": "other", "target": None, "cost_ms": 1, "problem": "no request"}
    lines = [json.dumps(line | {"op": op}) for op in ("tuning of add", "add")]
    job.write("kernels.jsonl", "\n".join(lines))
    assert [kernel["op"] for kernel in precompile(job)[1]["kernels"]] == ["add"]
