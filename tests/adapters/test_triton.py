"""Triton's kernels in our store."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import triton_harness
from harness import TESTS, needs
from triton_harness import files_in

from kernelcache._adapters.triton import packing

project = triton_harness.project
pytestmark = [pytest.mark.dsl, needs("triton")]

FILL = """
    no_gpu()

    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        tl.store(out + offsets, 111, mask=offsets < n)

    def build(out=Pointer(), n=64, BLOCK=64, **options):
        return fill.warmup(out, n, BLOCK=BLOCK, grid=(1,), **options)
"""
STAGES = """
    import hashlib
    kernel = build()
    texts = {k: v if type(v) is bytes else v.encode() for k, v in kernel.asm.items()}
    report([{k: hashlib.sha256(v).hexdigest() for k, v in texts.items()}, kernel.metadata.shared])
"""


@pytest.mark.parametrize(("arch", "binary"), [("90", "cubin"), ("gfx942", "hsaco")])
def test_a_hit_has_every_stage_that_triton_makes_without_us(project, arch, binary):
    project.program(FILL, STAGES)
    project.env["ARCH"] = arch
    cold, warm = project.run(), project.run()
    assert (cold.compiles, warm.compiles, len(project.entries("result"))) == (1, 0, 1)
    assert not project.tritons.exists()
    assert cold.result == warm.result == project.run(env=project.plain).result
    assert {binary, "ttir", "ttgir", "llir"} <= set(warm.result[0])


def test_a_finalizer_at_exit_still_has_its_modules_globals(project):
    project.write("holder.py", "")
    late = """
        import json
        class Last:
            def __del__(self): print("@result", json.dumps("ended"))
    """
    project.write("late.py", late)
    held = "import holder, late, sys\nsys.holder, holder.last = holder, late.Last()\n"
    project.program(FILL, held, "del holder, late\nbuild()")
    assert project.run().results == ["ended"] == project.run(env=project.plain).results


def test_everything_may_move(project):
    import triton

    project.program(FILL, "build()")
    for arch in ("90", "gfx942"):
        project.run(env={"ARCH": arch})
    site = project.base / "other-site"
    site.mkdir()
    (site / "triton").symlink_to(os.path.dirname(triton.__file__))
    moved = {
        "KERNELCACHE_DIR": shutil.move(project.cache, project.base / "moved-cache"),
        "PYTHONPATH": f"{site}:{project.env['PYTHONPATH']}",
        "TRITON_CACHE_DIR": "/dev/null/nowhere",
        "PYTHONHASHSEED": "7",
    }
    checkout = shutil.move(project.root, project.base / "moved-project")
    for arch in ("90", "gfx942"):
        run = project.run(env=moved | {"ARCH": arch}, cwd=checkout)
        assert (run.compiles, run.warnings) == (0, [])


@pytest.mark.parametrize("variable", ["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"])
def test_a_ptxas_counts_if_and_only_if_triton_runs_it(project, variable):
    real = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    script = f'#!/bin/sh\necho >>{project.root}/ran\nexec {real} "$@"\n'
    (path := project.write("other-ptxas", script)).chmod(0o755)
    project.program(FILL, "build()")
    project.run(env=project.plain | {variable: path})
    is_used = (project.root / "ran").exists()
    assert (project.run().compiles, project.run(env={variable: path}).compiles) == (1, is_used)


def test_importing_triton_loads_no_adapter_and_a_hit_nothing_that_only_a_miss_needs(project):
    ours = "report([name for name in sys.modules if name.startswith('kernelcache._')])\n"
    project.program(FILL, ours, "build()\n", ours)
    project.run()
    imported, after_hit = project.run().results
    loaded = {name.split(".")[2] for name in imported if name.startswith("kernelcache._adapters.")}
    assert loaded == {"bytecode"}  # which every process has
    for_a_miss = ("parallel", "recording", "waits", "pool", "rounds", "storing", "reachable")
    assert not [name for name in after_hit if name.endswith(for_a_miss)]


def test_files_that_the_first_release_packed_still_open():
    packed = (TESTS / "fixtures/triton-files-v1").read_bytes()
    assert packing.unpacked(packed, [["fill.json", 31], ["fill.ttir", 20]]) == {
        "fill.json": b'{"num_warps": 4, "num_ctas": 1}',
        "fill.ttir": b"tt.func public @fill",
    }


def test_reasons_name_what_changed(project):
    project.program(
        FILL,
        """
        build()
        build(BLOCK=128)
        build(Pointer(tl.float16))
        build(Pointer(address=4))
        build(n=63)
        build(num_warps=8)
        build(maxnreg=64)
        os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
        fill.device_caches.clear()
        build()
        """,
    )
    project.run()
    assert [event["reason"] for event in project.events()] == [
        "first compile",
        "argument BLOCK was 64, now 128",
        "argument out was *fp32, now *fp16",
        "argument out alignment was 16 bytes, now none",
        "argument n divisibility was 16, now none",
        "num_warps was 4, now 8",
        "maxnreg was absent, now 64",
        "variable TRITON_DISABLE_LINE_INFO was unset, now true",
    ]
    assert (
        project.events()[1]["key"] == "out=*fp32:16, n=i32:16, BLOCK=128, num_warps=4, num_stages=3"
    )


def test_edits_compile_only_if_they_reach_the_code(project):
    project.program(FILL, "build()\n@triton.jit\ndef other(x): tl.store(x, 1)")
    project.run()
    project.edit("main.py", "tl.store(x, 1)", "tl.store(x, 2)")
    project.edit("main.py", "tl.arange(0, BLOCK)", "tl.arange(0, BLOCK)  # one for each lane")
    assert project.run().compiles == 0
    project.edit("main.py", "no_gpu()", "no_gpu()\n")
    assert (project.run().compiles, project.reason()) == (1, "line of main.fill was 7, now 8")
    project.edit("main.py", "111", "222")
    assert (project.run().compiles, project.reason()) == (1, "source of main.fill changed")


def test_moved_lines_hit_only_where_the_code_holds_no_line_numbers(project):
    project.program(
        FILL,
        """
        import hashlib, re
        ptx = build().asm["ptx"]
        os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
        last = max(map(int, re.findall(r"\\.loc\\s+1 (\\d+)", ptx)))
        report([last, hashlib.sha256(build(BLOCK=32).asm["cubin"]).hexdigest()])
        build(debug=True)
        """,
    )
    line, cubin = project.run().result
    project.edit("main.py", "no_gpu()", "# A comment\nno_gpu()")
    project.edit("main.py", "    offsets =", "\n    # each lane's own\n    offsets =")
    moved = project.run()
    assert moved.result == project.run(env=project.plain).result == [line + 3, cubin]
    assert (moved.compiles, [e["compiled"] for e in project.events()[-3:]]) == (2, [1, 0, 1])
    # Triton's own key misses this one.
    project.edit("main.py", "@triton.jit\ndef fill", "@triton.jit(\n)\ndef fill")
    assert project.run().result == [line + 4, cubin]


def test_an_error_in_a_kernel_is_tritons_own_and_stores_nothing(project):
    project.program(
        FILL,
        """
        for options in ({"BLOCK": 63}, {"num_warps": 3}):
            try:
                build(**options)
            except Exception as error:
                report([type(error).__name__, str(error)])
        """,
    )
    ours = project.run()
    assert len(ours.results) == 2
    assert ours.results == project.run(env=project.plain).results
    assert (project.entries("result"), project.events()[0]["outcome"]) == ([], "error")


def test_tritons_switches_keep_their_meaning(project):
    project.program(FILL, "report('222' in build().asm['ttgir'])")
    project.env["TRITON_DUMP_DIR"] = project.env["TRITON_OVERRIDE_DIR"] = project.base / "dump"
    project.run()
    assert project.run(env={"TRITON_ALWAYS_COMPILE": "1"}).compiles == 1
    assert project.reason() == "TRITON_ALWAYS_COMPILE is set"
    project.run(env={"TRITON_KERNEL_DUMP": "1"})
    for dumped in files_in(project.base / "dump"):
        if dumped.suffix == ".ttgir":
            dumped.write_text(dumped.read_text().replace("1.110000e+02", "222.0"))
        else:
            dumped.unlink()
    project.edit("main.py", "'222'", "'2.22'")
    assert project.run(env={"TRITON_KERNEL_OVERRIDE": "1"}).result is True
    after = project.run(env={"TRITON_ALWAYS_COMPILE": "0"})
    assert (after.result, after.compiles, len(project.entries("result"))) == (False, 0, 1)


def test_a_cache_manager_of_the_users_is_the_only_cache(project):
    project.write(
        "manager.py",
        """
        from triton.runtime.cache import FileCacheManager

        class Manager(FileCacheManager):
            def put_group(self, *args):
                print("stored")
                return super().put_group(*args)
        """,
    )
    project.program(FILL, "build()")
    project.env["TRITON_CACHE_MANAGER"] = "manager:Manager"
    cold, warm = project.run(), project.run()
    assert (cold.stdout, cold.compiles, warm.compiles, project.entries("result")) == (
        "stored\n",
        1,
        0,
        [],
    )
    assert [event["outcome"] for event in project.events()] == ["uncacheable", "disk_hit"]


def test_settings_hold(project):
    project.program(
        FILL,
        """
        def attempt(**settings):
            fill.device_caches.clear()
            with kernelcache.override(**settings), kernelcache.capture() as events:
                try:
                    build()
                except kernelcache.CompileForbidden as error:
                    return error.reason
            return [event.outcome for event in events]

        report([
            attempt(on_compile="error"),
            attempt(on_compile="error", disable=True),
            attempt(disable=True),
            attempt(),
            attempt(on_compile="error"),
            attempt(recompile=True),
            attempt(adapters="-triton"),
        ])
        """,
    )
    run = project.run()
    assert run.result == [
        *("first compile", "the disk cache is off"),
        *(["uncacheable"], ["compiled"], ["disk_hit"], ["compiled"], []),
    ]
    assert run.compiles == 3


def test_compile_only_mode_fills_the_cache_for_a_gpu_that_is_not_here(project):
    project.program(
        FILL.replace("no_gpu()", "mode = sys.argv[1:] or no_gpu()"),
        """
        if mode:
            for target in ("sm_100a", "gfx942"):
                with kernelcache.override(target=target), kernelcache.compile_only_mode():
                    report(fill[(1,)](Pointer(), 64, BLOCK=64).metadata.target.arch)
        else:
            build()
        """,
    )
    assert project.run("main.py", "ahead").results == [100, "gfx942"]
    assert project.run(env={"ARCH": "100"}).compiles == 0


def test_enable_may_come_after_a_launch_and_after_a_wrapper_of_the_users(project):
    project.program(
        FILL,
        """
        build(BLOCK=16)
        inner = triton.compiler.compiler
        triton.compiler.compile = lambda *args, **kwargs: inner.compile(*args, **kwargs)
        kernelcache.enable()
        build(BLOCK=32)
        kernelcache.disable()
        build(BLOCK=64)
        """,
    )
    assert project.run(env=project.plain).compiles == 3
    assert (len(project.entries("result")), len(list(project.tritons.glob("*/*.cubin")))) == (1, 2)


def test_a_missing_private_name_means_one_warning_and_tritons_own_cache(project):
    project.program(FILL, "del triton.runtime.build._build\nkernelcache.enable()\nbuild()")
    run = project.run(env=project.plain)
    assert (run.compiles, len(run.warnings), project.entries("result")) == (1, 1, [])
    assert "does not fit" in run.warnings[0]


def test_tools_that_want_a_kernels_files_find_them_whole(project):
    project.program(
        FILL,
        """
        def check(group, kernel):
            report([
                open(path, "rb").read() == kernel.asm["cubin"]
                for name, path in group.items() if name.endswith(".cubin")
            ])

        kernel = build()
        check(kernel.metadata_group, kernel)
        heard = []
        triton.knobs.compilation.listener = lambda **told: heard.append(told)
        kernel = build(BLOCK=32)
        check(heard[0]["metadata_group"], kernel)
        report(heard[0]["cache_hit"])
        """,
    )
    assert project.run().results == [[True], [True], False]
    for path in project.tritons.glob("*/fill.*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert project.run().results == [[True], [True], True]


def test_what_is_unpacked_is_trimmed_and_nothing_else(project):
    project.program(
        FILL,
        """
        for block in sys.argv[1:]:
            source = triton.compiler.ASTSource(
                fill, {"out": "*fp32", "n": "i32", "BLOCK": "constexpr"}, {"BLOCK": int(block)}
            )
            triton.compile(source)
        """,
    )
    project.run("main.py", 8, env=project.plain)
    (tritons_own,) = project.tritons.iterdir()
    project.run("main.py", 16, 32, 64, 128)
    assert len(list(project.tritons.glob("*/*.cubin"))) == 5
    for path in project.tritons.rglob("*"):
        os.utime(path, (1, 1))
    project.run("main.py", 256, env={"KERNELCACHE_MAX_FILES": "3"})
    assert len(list(project.tritons.glob("*/*.cubin"))) == 4
    assert (tritons_own / "fill.cubin").exists()


def test_a_file_of_ir_and_a_gluon_kernel_are_cached(project):
    project.program(
        FILL,
        """
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl

        @gluon.jit
        def gluon_fill(out, LAYOUT: gl.constexpr):
            offsets = gl.arange(0, 256, layout=LAYOUT)
            gl.store(out + offsets, offsets.to(gl.float32))

        for width in (1, 2):
            gluon_fill.warmup(Pointer(), gl.BlockedLayout([width], [32], [4], [0]), grid=(1,))
        with open("fill.ttgir", "w") as file:
            file.write(build().asm["ttgir"])
        report(triton.compile("fill.ttgir").name)
        """,
    )
    cold, warm = project.run(), project.run()
    assert (cold.compiles, warm.compiles, warm.result, warm.warnings) == (4, 0, "fill", [])


def test_tritons_own_key_is_the_same_and_is_not_computed_again(project):
    project.program(
        """
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        key = triton.runtime.cache.triton_key()
        report([key, any("libtriton" in path for path in opened)])
        """
    )
    key, hashed = project.run().result
    assert hashed and project.run().result == [key, False]


STUBS = """
    from triton.backends.nvidia import driver

    @sys.addaudithook
    def count(event, args):
        if event == "subprocess.Popen" and "-shared" in args[1]:
            probe.compiled()

    SOURCE = '''
    #include <Python.h>
    static PyObject *answer(PyObject *self, PyObject *args) { return PyLong_FromLong(%d); }
    static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {NULL}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, methods};
    PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
    '''
    stubs = [
        triton.runtime.build.compile_module_from_src(
            SOURCE % n, "launcher", include_dirs=driver.include_dirs
        )
        for n in (1, 2, 1)
    ]
    report([stub.answer() for stub in stubs])
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_stubs_are_built_once_and_each_runs_its_own_code(project):
    project.program(STUBS)
    cold = [racer.finish() for racer in (project.start(), project.start())]
    assert sum(run.compiles for run in cold) == len(project.entries("result")) == 2
    refused = project.run(env={"PATH": "/nowhere"}, check=False)
    assert "compiler gcc is absent" in refused.warnings[0] and "C compiler" in refused.stderr
    warm = project.run(env={"PATH": "/nowhere", "KERNELCACHE_TRUST_TOOLCHAIN": 1})
    assert [run.result for run in (*cold, warm)] == [[1, 2, 1]] * 3
    assert not project.tritons.exists()


def test_settings_of_a_block_hold_in_the_threads_of_async_compiles(project):
    main = """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        with kernelcache.override(dir="other"), triton.AsyncCompileMode(pool):
            build()
        try:
            with kernelcache.no_compile(), triton.AsyncCompileMode(pool):
                build(BLOCK=128)
        except kernelcache.CompileForbidden:
            report("forbidden")
    """
    project.program(FILL, main)
    run = project.run()
    assert (run.result, run.compiles, project.entries("result")) == ("forbidden", 1, [])
    assert list(project.root.glob("other/entries-v1/*/*"))


def test_torchs_switch_for_all_caches_turns_ours_off(project):
    project.program(
        """
        no_gpu()

        @triton.jit
        def fill(out):
            tl.store(out, 1.0)

        fill.warmup(Pointer(), grid=(1,))
        """
    )
    for folder in "ab":  # Inductor gives Triton a new folder each time
        env = {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": 1, "TRITON_CACHE_DIR": folder}
        assert (project.run(env=env).compiles, project.entries("result")) == (1, [])
