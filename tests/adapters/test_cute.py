"""`jit_cache` on the real CuTe DSL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cute_programs import cute_project
from harness import needs

pytestmark = [pytest.mark.dsl, needs("cutlass", "tvm_ffi")]

SCALING = """
        @kernelcache.jit_cache
        def build(k):
            from scale import FFI, cute, scale, vector
            return cute.compile(scale, vector(), k, options=FFI)

        def result(k):
            x = numpy.ones(2, numpy.float32)
            build(k)(x)
            return float(x[1])

        exec(sys.argv[1] if sys.argv[1:] else "")
        probe.report([result(1), result(10), "cutlass" in sys.modules])
"""


def outcomes(project, count=2):
    return [(event["outcome"], event["trace_ms"] > 0) for event in project.events()[-count:]]


def test_a_scan_that_raises_costs_only_the_shortcut(project):
    cute_project(project, SCALING)
    project.edit("main.py", "return cute.", "if k < 0: import absent\n    return cute.")
    finder = """class Finder:
        def find_spec(name, *_):
            assert name != "absent"
    """
    setup = finder + "\nsys.meta_path.insert(0, Finder)"
    cold, warm = project.run("main.py", setup), project.run("main.py", setup)
    assert (cold.result[:2], cold.compiles, cold.warnings) == ([2, 20], 2, [])
    assert (warm.result[:2], warm.compiles) == ([2, 20], 0)
    assert "no shortcut: looking at what it reaches raised AssertionError" in project.reason()


def test_the_life_of_a_kernel_through_edits(project):
    cute_project(project, SCALING)
    cold = project.run()
    assert (cold.result, cold.compiles, cold.warnings) == ([2, 20, True], 2, [])

    project.edit("scale.py", "@cute.jit", "# A comment.\n" + "\n" * 10 + "@cute.jit")
    project.root = Path(shutil.move(project.root, project.base / "moved"))
    warm = project.run(env={"PYTHONHASHSEED": 7, "HOME": "/nonexistent"})
    assert (warm.result, warm.compiles, warm.warnings) == ([2, 20, False], 0, [])

    project.edit("scale.py", "from host", "def other_kernel(): pass\nfrom host")
    assert project.run().compiles == 0
    assert outcomes(project) == [("disk_hit", True)] * 2
    assert project.reason() == "traced again: scale.py changed"

    project.edit("mathlib/__init__.py", "2", "3")
    edited = project.run()
    assert (edited.result, edited.compiles) == ([3, 30, True], 2)
    assert project.reason() == "mathlib/__init__.py changed"

    for entry in project.entries("result"):
        entry.write_bytes(entry.read_bytes()[:-1])
    repaired = project.run()
    assert (repaired.result, repaired.compiles, len(repaired.warnings)) == ([3, 30, True], 2, 1)
    assert "damaged" in project.reason()

    for entry in project.entries("result"):
        entry.unlink()
    assert project.run(env={"KERNELCACHE_ON_COMPILE": "error"}, check=False).compiles == 0
    assert "evicted" in project.reason()


def test_racing_processes_and_threads_compile_and_trace_once(project):
    cute_project(project, SCALING)
    threads = (
        "import concurrent.futures as f; list(f.ThreadPoolExecutor(4).map(result, [1, 10] * 2))"
    )
    runs = [each.finish() for each in [project.start("main.py", threads) for _ in range(4)]]
    assert [run.result[:2] for run in runs] == [[2, 20]] * 4
    assert sum(run.compiles for run in runs) == 2
    assert sum(event["trace_ms"] > 0 for event in project.events()) == 2


def test_a_compile_in_another_thread_is_no_monkeypatch(project):
    cute_project(project, SCALING)
    during_the_link = """if True:
        import threading
        other = threading.Thread(target=result, args=[10])
        def hook(event, arguments):
            if event == "subprocess.Popen" and "-shared" in arguments[1] and not other.ident:
                other.start(), other.join(2)
        sys.addaudithook(hook)
        result(1), other.join()
    """
    assert project.run("main.py", during_the_link).compiles == 2
    assert [event["reason"] for event in project.events() if "shortcut" in event["reason"]] == []


def test_settings_and_targets_separate_entries(project):
    cute_project(project, SCALING)
    project.run(env={"KERNELCACHE_TARGET": "sm_90a"})
    assert project.run(env={"KERNELCACHE_TARGET": "sm_100a"}).compiles == 2
    assert project.reason() == "target was sm_90a, now sm_100a"
    flag = {"KERNELCACHE_TARGET": "sm_100a", "CUTE_DSL_COMPILER_OPT": "opt-level=1"}
    assert project.run(env=flag).compiles == 2
    assert project.reason() == "variable CUTE_DSL_COMPILER_OPT was unset, now opt-level=1"
    # The DSL has copied its variables by then, so this one has no effect on it.
    late = "import cutlass.cute, os; os.environ['CUTE_DSL_COMPILER_OPT'] = 'opt-level=1'"
    assert project.run("main.py", late, env={"KERNELCACHE_TARGET": "sm_100a"}).result[:2] == [2, 20]
    assert [traced for _, traced in outcomes(project)] == [True, True]


@pytest.mark.slow
def test_a_dsl_patched_under_the_same_version_misses(project):
    import cutlass

    cute_project(project, SCALING)
    project.run()
    installed = Path(cutlass.__file__).parents[2]
    copy = project.base / "site" / installed.name
    # Links to the large files, and copies of the rest.
    shutil.copytree(
        installed,
        copy,
        copy_function=lambda a, b: os.symlink(a, b) if a.endswith(".so") else shutil.copy2(a, b),
    )
    for info in installed.parent.glob("nvidia_cutlass_dsl*.dist-info"):
        shutil.copytree(info, copy.parent / info.name)
    moved = f"sys.path.insert(0, {str(copy / 'dsl_packages')!r})"
    assert project.run("main.py", moved).result == [2, 20, False]
    with open(copy / "dsl_packages/cutlass/cute/core.py", "a") as file:
        file.write("PATCHED = True\n")
    assert project.run("main.py", moved).compiles == 2
    assert project.reason().startswith("compiler cutlass was")


def test_what_reaches_the_trace_behind_the_scans_back(project):
    main = """
        import os
        from scale import *
        import mathlib, os

        def result(build, k):
            x = numpy.ones(1, numpy.float32)
            build(k)(x)
            return float(x[0])

        plain = kernelcache.jit_cache(lambda k: cute.compile(scale, vector(), k, options=FFI))
        results = [result(plain, 1)]
        if "patch" in sys.argv:
            multiply = cutlass.Float32.__mul__
            cutlass.Float32.__mul__ = lambda a, b, **k: multiply(a, b + 1, **k)
        results.append(result(plain, 10))

        def from_pid(k):  # which is no input
            return cute.compile(scale, vector(), os.getpid(), options=FFI)

        results.append(result(kernelcache.jit_cache(from_pid, shortcut=False), 0))
        results.append(result(kernelcache.jit_cache(from_pid), 0))
        probe.report([os.getpid(), *results])
    """
    cute_project(project, main)
    pid, *results = project.run().result
    assert results == [2, 20, 2 * pid, 2 * pid]
    verified = project.run(env={"KERNELCACHE_VERIFY": 1})
    pid, *results = verified.result
    assert (results, verified.compiles) == ([2, 20, 2 * pid, 2 * pid], 1)
    assert ["mismatch" in warning for warning in verified.warnings] == [True]
    pid, *results = project.run("main.py", "patch").result
    assert results == [2, 33, 3 * (pid + 1), 3 * (pid + 1)]


def test_code_in_a_registry_of_the_dsl_counts(project):
    main = """
        from scale import *
        from cutlass.base_dsl.utils import tree_utils
        from box import Box
        import rules

        @kernelcache.jit_cache
        def build():
            k = tree_utils.tree_unflatten(tree_utils.tree_flatten(Box())[-1], [])
            return cute.compile(scale, vector(), k, options=FFI)

        x = numpy.ones(1, numpy.float32)
        build()(x)
        probe.report([float(x[0]), build.cache_info().misses])
    """
    rules = """
        from box import Box
        from cutlass.base_dsl.utils.tree_utils import register_pytree_node
        register_pytree_node(Box, lambda box: (None, []), lambda *_: 10)
    """
    cute_project(project, main)
    project.write("box.py", "class Box: pass")
    project.write("rules.py", rules)
    assert [project.run().result for _ in range(2)] == [[20, 1], [20, 0]]
    project.edit("rules.py", "10", "30")
    assert project.run().result == [60, 1]


def test_every_registry_of_the_dsl_has_been_reviewed(project):
    main = """
        import probe, sys, cutlass.cute
        from kernelcache._adapters import patches
        from kernelcache._adapters.cute.monkeypatches import REGISTRIES
        found = patches.Patches(["cutlass"], lambda name: "._mlir." not in name)
        found.found()
        probe.report(sorted(found._registries.keys() - map(".".join, REGISTRIES.items())))
    """
    project.write("main.py", main)
    # Those of arguments' adapters are searched for monkeypatches. The others hold no traced code.
    known = (
        "JitArgAdapterRegistry|_library_unload_callbacks|_deferred_for_errors|_PREFIXES|_symbol_"
    )
    assert [name for name in project.run().result if not re.search(known, name)] == []


def test_a_kernel_file_edited_after_its_import_poisons_nothing(project):
    cute_project(project, SCALING)
    original = (project.root / "scale.py").read_text()
    edit = f"import scale; open('scale.py', 'w').write({original.replace('* k', '* 5 * k')!r})"
    # The DSL traces the new text, though the old one was imported.
    assert project.run("main.py", edit).result[:2] == [10, 100]
    assert project.entries("shortcut") == []
    project.write("scale.py", original)
    assert project.run().result[:2] == [2, 20]


CALLS = """
        import ctypes, dataclasses, os, typing
        from host import *

        @dataclasses.dataclass(frozen=True)
        class Shift:
            by: cutlass.Float32

        class Pair(typing.NamedTuple):
            a: cutlass.Float32
            b: cutlass.Float32

        @cute.jit
        def axpy(x: cute.Tensor, y: cute.Tensor, pair: Pair, shift: Shift, k: cutlass.Constexpr,
                 a: cutlass.Float32 = 2.0, *, b: cutlass.Int32 = 0):
            for i in range(x.shape[0]):
                y[i] = x[i] * a * k + b + pair.a * pair.b + shift.by

        @cute.jit
        def store(to: cute.Pointer, value: cutlass.Float32):
            # Both conversions call a helper on the oldest CPU. Few systems have one for BFloat16.
            half = sum(cutlass.Float32(cutlass.Float16(v)) for v in (value * 0.5, value * 1.5))
            cute.make_tensor(to, cute.make_layout(1))[0] = half

        one = cutlass.Float32(1)

        @kernelcache.jit_cache
        def build(options, same_size=True):
            n = cute.sym_int()
            y = vector(n if same_size else None)
            scalars = Pair(one, one), Shift(one), 10, one
            return cute.compile(axpy, vector(n), y, *scalars, b=0, options=options)

        @kernelcache.jit_cache
        def build_store():
            pointer = cute.runtime.make_ptr(cutlass.Float32, 0, cute.AddressSpace.generic)
            kernel = cute.compile(store, pointer, one, options=FFI)
            kernel.tile = (1, 2)
            return kernel

        x, y, longer = (numpy.ones(n, numpy.float32) for n in (2, 2, 3))
        rest = Pair(cutlass.Float32(2), cutlass.Float32(3)), Shift(cutlass.Float32(100))

        def attempt(call):
            y[:] = 0
            try:
                call()
            except Exception as error:
                return [type(error).__name__, str(error)]
            return float(y[0])

        def exported(kernel):
            kernel.export_to_c("out.o", "out")
            module = cute.runtime.load_module("out.o", enable_tvm_ffi=True)
            module.out(x, y, (2., 3.), (100.,), 1., 1)

        ffi, classic, pointers = build(FFI), build(""), build_store()
        tensors = dynamic(x), dynamic(y)
        plain = Pair(2.0, 3.0), Shift(100.0)
        probe.report({
            "default": attempt(lambda: ffi(x, y, *plain)),
            "keywords": attempt(lambda: ffi(x, y=y, pair=plain[0], shift=plain[1], a=3.0, b=1)),
            "to": attempt(lambda: ffi.to(None)(x, y, *plain)),
            "sizes": attempt(lambda: ffi(x, longer, *plain)),
            "free sizes": attempt(lambda: build(FFI, False)(x[:1], y, *plain)),
            "dtype": attempt(lambda: ffi(x.astype("int32"), y, *plain)),
            "missing": attempt(lambda: ffi(x)),
            "export": attempt(lambda: exported(ffi)),
            "address": attempt(lambda: pointers(y.ctypes.data, 1.5)),
            "ctypes": attempt(lambda: pointers(to=ctypes.c_void_p(y.ctypes.data), value=2.5)),
            "attribute": pointers.tile,
            "class": isinstance(ffi, cutlass.base_dsl.jit_executor.JitCompiledFunction),
            "classic": attempt(lambda: classic(*tensors, *rest)),
            "classic keywords": attempt(lambda: classic.to(None)(*tensors, *rest, b=1, a=3)),
            "classic missing": attempt(lambda: classic(dynamic(x)))[0],
            "classic class": type(classic).__name__,
        })
"""


def test_a_hit_is_called_exactly_like_a_fresh_kernel(project):
    cute_project(project, CALLS)
    fresh = project.run(env={"KERNELCACHE_DISABLE": 1}).result
    numbers = {name: value for name, value in fresh.items() if isinstance(value, float)}
    assert numbers == {
        **dict.fromkeys(["default", "to", "free sizes", "classic"], 126),
        **dict.fromkeys(["keywords", "classic keywords"], 137),
        "export": 117,
        "address": 3,
        "ctypes": 5,
    }
    cold = project.run()
    assert (cold.result, cold.compiles, cold.warnings) == (fresh, 4, [])
    warm = project.run()
    assert (warm.result, warm.compiles, warm.warnings) == (fresh, 0, [])
    assert outcomes(project, 4) == [("disk_hit", False)] * 4
    for shortcut in project.entries("shortcut"):
        shortcut.unlink()
    traced = project.run()
    assert (traced.result, traced.compiles) == (fresh, 0)


CLASSIC = """
        from scale import *

        @kernelcache.jit_cache
        def build(k, options):
            return cute.compile(scale, vector(), k, options=options, export_name="same_name")

        results = []
        for k in range(1, 4):
            x = numpy.ones(2, numpy.float32)
            build(k, FFI)(x)
            build(k, "")(dynamic(x))
            results.append(float(x[0]))
        build(1, "").export_to_c(".", "out")
        cute.runtime.load_module("out.o").out(dynamic(x))
        with kernelcache.compile_only_mode():
            idle = build(5, FFI)
            idle(x), idle.to(0)(x)
        is_linked = "memfd:kernelcache" in open("/proc/self/maps").read()
        probe.report([*results, float(x[0]), open("out.h").read(), is_linked])
"""


@pytest.mark.parametrize("has_linker", [True, False])
def test_objects_with_one_symbol_name_each_run_their_own_code(has_linker, project):
    cute_project(project, CLASSIC)
    cold = project.run(env={} if has_linker else {"PATH": "/nonexistent"})
    assert (cold.result[:4], cold.result[5], cold.warnings) == ([4, 16, 36, 72], has_linker, [])
    warm = project.run()
    assert (warm.result, warm.compiles, warm.warnings) == (cold.result, 0, [])


def test_host_code_runs_on_the_oldest_cpu_and_from_a_noexec_folder(project):
    from kernelcache._model.entry import Entry

    cute_project(project, CLASSIC)
    project.run()
    for path in project.entries("result"):
        (project.base / "code.o").write_bytes(Entry(path.read_bytes()).payload("object"))
        listing = subprocess.check_output(["objdump", "-d", project.base / "code.o"], text=True)
        assert "ret" in listing
        assert "\tv" not in listing  # AVX instructions, and no others, start with v
    if subprocess.run(["unshare", "-m", "true"], capture_output=True, check=False).returncode == 0:
        script = 'mount --bind -o noexec ../cache ../cache && TMPDIR=../cache exec "$@"'
        run = project.spawn(
            "unshare", "-m", "sh", "-c", script, "sh", sys.executable, "main.py"
        ).finish()
        assert (run.result[:3], run.compiles, run.warnings) == ([4, 16, 36], 0, [])


def test_odd_results_and_a_cached_call_inside_a_trace(project):
    main = """
        import threading, time
        from scale import *

        @kernelcache.jit_cache
        def pair(k):
            return cute.compile(scale, vector(), k, options=FFI), k

        @kernelcache.jit_cache
        def broken(k):
            return cute.compile(scale, vector(), "text", options=FFI)

        holding = threading.Event()

        @kernelcache.jit_cache
        def table():
            if threading.current_thread() is not threading.main_thread():
                holding.set()
                tracing.wait()
                cute.compile(scale, vector(), 7, options=FFI)
            return b"\\3"

        tracing = threading.Event()

        def wanted_by_the_other_thread():
            tracing.set()
            return table()[0]

        @cute.jit
        def outer(x: cute.Tensor):
            x[0] = x[0] * wanted_by_the_other_thread()

        x = numpy.ones(1, numpy.float32)
        pair(1)[0](x)
        try:
            broken(1)
        except Exception as error:
            failure = type(error).__module__
        other = threading.Thread(target=table)
        other.start()
        while other.is_alive() and not holding.wait(0.01):
            pass
        kernelcache.compile_and_cache(0, lambda: cute.compile(outer, vector(), options=FFI))(x)
        tracing.set()
        other.join()
        probe.report([float(x[0]), failure.partition(".")[0]])
    """
    cute_project(project, main)
    project.env["KERNELCACHE_LOCK_TIMEOUT"] = "60"
    for compiles in (3, 0):
        run = project.run()
        assert (run.result[0], run.compiles) == (6, compiles)
        assert len(run.warnings) == 2 and "pair is traced in every process" in run.warnings[0]
        assert "table is kept in memory only: it calls threading.current_thread" in run.warnings[1]


def test_an_array_that_a_bare_trace_can_read_counts_by_its_contents(project):
    main = """
        import dataclasses, typing
        from host import *
        kernelcache.enable()

        class Pair(typing.NamedTuple):
            numbers: numpy.ndarray

        @dataclasses.dataclass(frozen=True)
        class Table:
            numbers: cutlass.Constexpr

        @cute.jit
        def fill(x: cute.Tensor, record):
            x[0] = float(record.numbers[0])

        x = numpy.zeros(1, numpy.float32)
        for record in (kind(numpy.full(1, k)) for kind in (Pair, Table) for k in (2, 3)):
            cute.compile(fill, vector(), record)(dynamic(x), record)
            probe.report(float(x[0]))
    """
    cute_project(project, main)
    assert project.run().results == [2, 3, 2, 3]
    assert len(project.entries("shortcut")) == 4
