"""A monkeypatch of Triton is an input, and an unpatched compiler adds none."""

import pytest
import triton_harness
from harness import needs

project = triton_harness.project

# Nothing here names Triton.
IN_PLACE_HELPERS = """
    def flip(f):
        f.__defaults__ = tuple(True if one is False else one for one in f.__defaults__)

    def copy(source, to, field):
        setattr(to, f"__{field}__", getattr(source, f"__{field}__"))

    def bind(wrapper, **fixed):
        inner = wrapper.__wrapped__
        (cell,) = (one for one in wrapper.__closure__ if one.cell_contents is inner)
        cell.cell_contents = lambda *args, **kwargs: inner(*args, **kwargs | fixed)
"""
TRITON = """
    from triton.backends.nvidia import compiler as nvidia
    from triton.compiler.code_generator import CodeGenerator
    from triton.language.semantic import TritonSemantic
    import functools, settings

    no_gpu()
    calls, patch = [], sys.argv[1]
    make_ptx = nvidia.CUDABackend.make_ptx

    @functools.wraps(make_ptx)
    def marking(*args, **kwargs):
        calls.append(len(calls))
        return make_ptx(*args, **kwargs) + f"// mark {settings.MARK} {open('note.txt').read()}"

    if patch == "back end":
        nvidia.CUDABackend.make_ptx = marking
    elif patch == "swap":
        TritonSemantic.mul = TritonSemantic.add
    elif patch == "launch":
        triton.JITFunction.run = functools.partialmethod(triton.JITFunction.run)
        triton.compiler.CompiledKernel.launch_metadata = lambda *args: None
    kernelcache.enable()

    @triton.jit
    def scale(out, BLOCK: tl.constexpr):
        tl.store(out, tl.load(out) * 3)

    for block in (1, 2):
        asm = scale.warmup(Pointer(), BLOCK=block, grid=(1,)).asm
    report([asm["ptx"].partition("// mark ")[2], "arith.mulf" in asm["ttir"]])
"""


@needs("triton")
@pytest.mark.dsl
@pytest.mark.parametrize("is_late", [False, True], ids=["below run", "late enable"])
def test_tritons_back_end_and_swapped_functions_count(project, is_late):
    project.program(TRITON)
    project.write("settings.py", "MARK = 1")
    project.write("note.txt", "a")

    def run(patch, is_late=is_late):
        done = project.run("main.py", patch, env=project.plain if is_late else {})
        assert done.warnings == []
        return done.compiles, *done.result

    assert run("none") == (2, "", True)
    assert run("launch", not is_late) == (0, "", True)
    assert run("swap") == (2, "", False)
    assert "monkeypatch of triton.language.semantic.TritonSemantic.mul" in project.reason()
    assert run("back end") == (2, "1 a", True)
    assert run("back end", not is_late) == (0, "1 a", True)
    project.edit("settings.py", "1", "2")
    assert run("back end") == (2, "2 a", True)
    project.write("note.txt", "b")
    assert run("back end") == (2, "2 b", True)


@needs("triton")
@pytest.mark.dsl
@pytest.mark.parametrize("is_late", [False, True], ids=["below run", "late enable"])
def test_a_function_of_tritons_that_is_changed_where_it_is_counts(project, is_late):
    project.write("util.py", IN_PLACE_HELPERS)
    project.program(
        """
        import inspect, util
        from triton.language.semantic import TritonSemantic
        no_gpu()
        if "text" in sys.argv:
            tl.sigmoid._unsafe_update_src(tl.sigmoid.src.replace("1 +", "1 -"))
        if "code" in sys.argv:
            util.copy(TritonSemantic.sub, TritonSemantic.mul, "code")
        if "default" in sys.argv:
            util.flip(inspect.unwrap(tl.load))
        if "closure" in sys.argv:
            util.bind(tl.load, volatile=True)
        kernelcache.enable()

        @triton.jit
        def scale(out):
            tl.store(out, tl.sigmoid(tl.load(out)) * 3)

        text = scale.warmup(Pointer(), grid=(1,)).asm["ttir"]
        report([word in text for word in ("arith.addf", "arith.mulf", "isVolatile")])
        """
    )
    ways = ("none", "text", "code", "default", "closure", "none")
    runs = [project.run("main.py", way, env=project.plain if is_late else {}) for way in ways]
    assert [run.compiles for run in runs] == [1, 1, 1, 1, 1, 0]
    assert [run.result for run in runs[:5]] == [[1, 1, 0], [0, 1, 0], [1, 0, 0], *[[1, 1, 1]] * 2]


INDIRECT = {
    "method": "tl.tensor.sqrt = tl.tensor.sqrt_rn",
    "by data": "setattr(tl.tensor, sys.argv[2], tl.tensor.sqrt_rn)",
    "native": "ir.builder.create_fadd = ir.builder.create_fsub",
    "constant": "llvm.OPTIMIZE_O3 = llvm.OPTIMIZE_O0",
    "closure": "tl.exp.__closure__[0].cell_contents = tl.exp2.__closure__[0].cell_contents",
    "mock": "mock.patch.object(nvidia, 'ptx_get_version', return_value=84).start()",
    "table": "names = CodeGenerator.builtin_namespace; names['min'] = names['max']",
    "back end": """if True:
        class Marking(nvidia.CUDABackend):
            def make_ptx(self, *args): return super().make_ptx(*args) + '// mark'
        held = triton.backends.backends
        held['nvidia'] = type(held['nvidia'])(Marking, held['nvidia'].driver)
    """,
    "other mock": "mock.patch.object(nvidia, 'ptx_get_version', return_value=85).start()",
}


@needs("triton")
@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True], ids=["below run", "late enable"])
def test_a_patch_that_replaces_no_function_by_the_programs_counts(project, is_late):
    project.program(
        """
        import hashlib
        from unittest import mock
        from triton._C.libtriton import ir, llvm
        from triton.compiler.code_generator import CodeGenerator
        from triton.backends.nvidia import compiler as nvidia
        no_gpu()
        exec(open(sys.argv[1]).read())
        kernelcache.enable()

        @triton.jit
        def kernel(out):
            x = tl.load(out + tl.arange(0, 128))
            y = min(x, 1.0) + x.sqrt()
            tl.store(out + tl.arange(0, 128), tl.exp(x) * 3 + y + tl.sum(x, 0))

        report(hashlib.md5(kernel.warmup(Pointer(), grid=(1,)).asm["ptx"].encode()).hexdigest())
        """
    )
    results = {}
    for name, patch in ({"none": ""} | INDIRECT).items():
        project.write(name, patch)
        run = project.run("main.py", name, "sqrt", env=project.plain if is_late else {})
        results[name] = run.result
        assert run.compiles == (name != "by data"), name
    assert results.pop("by data") == results["method"]
    del results["constant"]  # this kernel is the same without LLVM's optimiser
    assert len(set(results.values())) == len(results), results


@needs("triton")
def test_the_search_of_the_programs_source_reads_no_pipe(project):
    project.program(
        """
        import types
        no_gpu()
        for name, path in ("by_number", f"/proc/self/fd/{os.pipe()[0]}"), ("named", "pipe.py"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__file__ = path
        os.mkfifo("pipe.py")
        kernelcache.enable()

        @triton.jit
        def fill(out):
            tl.store(out, 1)

        fill.warmup(Pointer(), grid=(1,))
        """
    )
    assert project.start("main.py", env=project.plain).finish(timeout=60).compiles == 1


@needs("triton")
@pytest.mark.dsl
def test_a_function_that_is_changed_between_compiles_counts_until_it_is_put_back(project):
    project.write("util.py", IN_PLACE_HELPERS)
    project.program(
        """
        import inspect, util
        no_gpu()

        @triton.jit
        def scale(out):
            tl.store(out, tl.load(out) * 3)

        def is_volatile():
            scale.device_caches.clear()
            return "isVolatile" in scale.warmup(Pointer(), grid=(1,)).asm["ttir"]

        load = inspect.unwrap(tl.load)
        usual, seen = load.__defaults__, [is_volatile() for _ in range(4)]
        util.flip(load)
        seen.append(is_volatile())
        load.__defaults__ = usual
        report([*seen, is_volatile()])
        """
    )
    runs = [project.run(), project.run()]
    assert [(run.result, run.compiles) for run in runs] == [([0, 0, 0, 0, 1, 0], n) for n in (2, 0)]


@needs("triton")
@pytest.mark.dsl
@pytest.mark.parametrize("place", [0, 1], ids=["before our hook", "behind it"])
def test_what_an_import_hook_patches_during_tritons_import_counts(project, place):
    hook = """
        import importlib.util, sys

        class Hook:
            def find_spec(self, name, path, target=None):
                if name != "triton.language.semantic" or self not in sys.meta_path:
                    return None
                sys.meta_path.remove(self)
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                execute = spec.loader.exec_module

                def patching(module):
                    execute(module)
                    module.TritonSemantic.mul = module.TritonSemantic.add

                spec.loader.exec_module = patching
                return spec

        if sys.argv[1:]:
            sys.meta_path.insert(int(sys.argv[1]), Hook())
        import main
    """
    project.write("start.py", hook)
    project.program(
        """
        no_gpu()

        @triton.jit
        def scale(out):
            tl.store(out, tl.load(out) * 3)

        report("arith.mulf" in scale.warmup(Pointer(), grid=(1,)).asm["ttir"])
        """
    )
    assert [project.run("start.py", *how).result for how in ([], [str(place)])] == [True, False]


@needs("triton")
@pytest.mark.dsl
def test_a_patch_counts_from_when_it_is_made_until_it_is_undone(project):
    project.program(
        """
        import triton.experimental.gluon.language, triton.language.extra.cuda.libdevice
        from triton.backends.nvidia import compiler as nvidia
        from triton.language import math
        no_gpu()

        @triton.jit
        def fill(out):
            tl.store(out, 1)

        def target():
            fill.device_caches.clear()
            ptx = fill.warmup(Pointer(), grid=(1,)).asm["ptx"]
            report(ptx.partition(".version ")[2][:3])

        target()
        usual, nvidia.ptx_get_version = nvidia.ptx_get_version, lambda version: 84
        target()
        nvidia.ptx_get_version = usual
        target()
        """
    )
    run = project.run()
    assert run.compiles == 2 and run.results[0] == run.results[2] != run.results[1] == "8.4"
    is_patched = [b"monkeypatch" in path.read_bytes() for path in project.entries("result")]
    assert sorted(is_patched) == [False, True]


@needs("triton")
def test_a_wrapper_of_compile_that_is_older_than_enable_counts(project):
    project.program(
        """
        no_gpu()
        compile = triton.compiler.compile
        triton.compiler.compile = lambda src, target, options: compile(
            src, target, options | {"num_warps": 2}
        )
        kernelcache.enable()

        @triton.jit
        def fill(out):
            tl.store(out, 1)

        report(fill.warmup(Pointer(), grid=(1,)).metadata.num_warps)
        """
    )
    runs = [project.run(env=project.plain) for _ in range(2)]
    project.edit("main.py", ": 2}", ": 8}")
    runs.append(project.run(env=project.plain))
    assert [(run.compiles, run.result) for run in runs] == [(1, 2), (0, 2), (1, 8)]


EARLY = """
    from triton.language.extra.cuda import libdevice

    no_gpu()
    if sys.argv[1] == "same name":
        tl.exp = tl.math.exp = libdevice.exp
    elif sys.argv[1] == "constant":
        triton._utils.TRITON_MAX_TENSOR_NUMEL = 1
    kernelcache.enable()

    @triton.jit
    def grow(out):
        at = out + tl.arange(0, 2)
        tl.store(at, tl.math.exp(tl.load(at)))

    try:
        report("__nv_expf" in grow.warmup(Pointer(), grid=(1,)).asm["ttir"])
    except triton.CompilationError:
        report("too large")
"""


@needs("triton")
def test_a_swap_or_a_constant_that_is_older_than_enable_counts(project):
    project.program(EARLY)
    results = [project.run("main.py", "none").result]
    results += [project.run("main.py", "constant", env=project.plain).result]
    results += [project.run("main.py", "same name", env=project.plain).result]
    assert results == [False, "too large", True]
    assert "monkeypatch of triton.language.math.exp" in project.reason()


TABLE = """
    from triton.compiler import code_generator
    from triton._utils import type_canonicalisation_dict
    no_gpu()
    if sys.argv[1] == "entry":
        methods = code_generator.CodeGenerator._method_name_for_bin_op
        methods[code_generator.ast.Mult] = "__add__"
    elif sys.argv[1] == "computed":
        type_canonicalisation_dict["fp32"] = "fp16"
    kernelcache.enable()

    @triton.jit
    def scale(out):
        tl.store(out, tl.load(out) * 3)

    report("arith.mulf" in scale.warmup(Pointer(), grid=(1,)).asm["ttir"])
"""


@needs("triton")
@pytest.mark.slow
def test_a_change_inside_a_table_counts_whenever_it_was_made(project):
    project.program(TABLE)
    ways = [("none", {}), ("none", project.plain), ("entry", project.plain), ("entry", {})]
    runs = [project.run("main.py", way, env=env) for way, env in ways]
    assert [(run.compiles, run.result) for run in runs] == [(1, 1), (0, 1), (1, 0), (0, 0)]
    project.run("main.py", "computed", env=project.plain)
    assert "type_canonicalisation_dict" in project.reason()


@needs("triton")
@pytest.mark.slow
def test_a_change_after_a_kernel_was_loaded_acts_as_without_us(project):
    """Triton keeps what it has loaded. It compiles with the new value, or refuses a new global."""
    project.write("cfg.py", "N = 1001")
    project.program(
        """
        import cfg
        no_gpu()
        M = tl.constexpr(2001)

        @triton.jit
        def fill(out, K: tl.constexpr):
            tl.store(out, cfg.N)
            tl.store(out + K, M)

        def look(k):
            try:
                text = fill.warmup(Pointer(), k, grid=(1,)).asm["ttir"]
                report([n for n in (1001, 1002, 2001, 2002) if f"{n / 1000:.6f}e+03" in text])
            except RuntimeError as error:
                report(str(error)[:17])

        look(1)
        cfg.N = 1002
        look(1), look(2)
        M = tl.constexpr(2002)
        look(1)
        """
    )
    expected = [[1001, 2001], [1001, 2001], [1002, 2001], "Global variable M"]
    assert project.run(env=project.plain).results == expected
    runs = [project.run() for _ in range(2)]
    assert [(run.results, run.compiles) for run in runs] == [(expected, 2), (expected, 0)]


@needs("triton")
def test_verify_finds_a_stale_kernel(project):
    project.program(
        """
        from kernelcache._adapters.triton.scan import KernelScan
        KernelScan._constant = lambda *_: None  # as if we could not see the constant
        no_gpu()
        N = tl.constexpr(int(sys.argv[1]))

        @triton.jit
        def fill(out):
            tl.store(out, N)

        report("2.000" in fill.warmup(Pointer(), grid=(1,)).asm["ttir"])
        """
    )

    def run(number, verify=0):
        done = project.run("main.py", number, env={"KERNELCACHE_VERIFY": verify})
        return done.result, len(done.warnings)

    assert [run("1"), run("1", 1), run("2"), run("2", 1)] == [(0, 0), (0, 0), (0, 0), (1, 1)]


@needs("triton")
def test_a_wrapper_around_the_start_of_ptxas_counts(project):
    project.program(
        """
        import subprocess
        no_gpu()
        run = subprocess.run
        def unoptimised(command, **options):
            return run([*command, "--opt-level=0"] if "-o" in command else command, **options)
        start = subprocess.Popen.__init__
        def started(self, command, **options):
            start(self, [*command, "--opt-level=0"] if "-o" in command else command, **options)
        if sys.argv[1:] == ["function"]:
            subprocess.run = unoptimised
        elif sys.argv[1:] == ["class"]:
            subprocess.Popen = type("Popen", (subprocess.Popen,), {"__init__": started})
        elif sys.argv[1:] == ["method"]:
            subprocess.Popen.__init__ = started
        elif sys.argv[1:] == ["private"]:
            execute = subprocess.Popen._execute_child
            subprocess.Popen._execute_child = lambda self, words, *rest: execute(
                self, [*words, "--opt-level=0"] if "-o" in words else words, *rest
            )

        @triton.jit
        def scale(out):
            tl.store(out, tl.load(out) * 3)

        report(len(scale.warmup(Pointer(), grid=(1,)).asm["cubin"]))
        """
    )
    plain, *patched, again = (
        project.run("main.py", *how.split())
        for how in ("", "function", "class", "method", "private", "")
    )
    assert [run.compiles for run in (plain, *patched, again)] == [1, 1, 1, 1, 1, 0]
    assert all(run.result != plain.result == again.result for run in patched)


@needs("triton")
def test_a_patch_of_the_parser_that_triton_uses_counts(project):
    project.program(
        """
        import ast
        no_gpu()
        parse = ast.parse
        if sys.argv[1:]:
            ast.parse = lambda text, *a, **k: parse(text.replace("* 3", "* 77"), *a, **k)

        @triton.jit
        def scale(out):
            tl.store(out, tl.load(out) * 3)

        report("constant 7.7" in scale.warmup(Pointer(), grid=(1,)).asm["ttir"])
        """
    )
    runs = [project.run("main.py", *how) for how in ([], ["patched"], ["patched"], [])]
    assert [(run.result, run.compiles) for run in runs] == [(0, 1), (1, 1), (1, 0), (0, 0)]
