"""What a TileLang kernel depends on apart from its own code."""

import importlib.util
import os
import shutil
import subprocess

import pytest
import tilelang_harness
from harness import needs
from tilelang_harness import needs_nvcc, program

from kernelcache._model.entry import Entry

pytestmark = needs("tilelang")
project = tilelang_harness.project

TIMES = 'extern "C" float change(float x) { return x * FACTOR; }'
ON_GPU = "__device__ float change(float x) { return x * FACTOR; }"


def times(factor):
    return TIMES.replace("FACTOR", str(factor))


def installed():
    return importlib.util.find_spec("tilelang").submodule_search_locations[0]


def test_a_header_counts_through_others_but_not_by_its_place(project):
    project.write("include/change.h", f'#include "detail/factor.h"\n{TIMES}')
    project.write("include/detail/factor.h", "#define FACTOR 2")
    program(
        project,
        """
    flags = ["-I" + os.path.abspath("include")]
    probe.report(on_cpu(calling('#include "change.h"'), compile_flags=flags))
    """,
    )
    assert project.forked().result == 2
    project.edit("include/detail/factor.h", "2", "3")
    assert project.forked().result == 3
    assert project.reason() == "detail/factor.h changed"

    project.edit("include/detail/factor.h", "3", "2")
    project.write("include/unused.h", "")
    project.edit("main.py", "flags = ", "# moved down\n\nflags = ")
    moved = project.forked(cwd=shutil.move(project.root, project.base / "moved"))
    assert (moved.result, moved.compiles) == (2, 0)


@pytest.mark.parametrize(
    ("source", "flags", "env"),
    [
        ("#include <change.h>", [], {"CPATH": "include"}),
        ('#include "ROOT/include/change.h"', [], {}),
        ("", ["-include include/change.h"], {}),
        ("#define TEXT(x) #x\n#include TEXT(change.h)", ["@flags.txt"], {}),
    ],
)
def test_a_header_counts_however_it_is_found(project, source, flags, env):
    project.write("include/change.h", times(2))
    project.write("flags.txt", "-isystem include")
    source = source.replace("ROOT", str(project.root))
    program(
        project,
        f"""
    results = [on_cpu(calling({source!r}), compile_flags={flags})]
    open("include/change.h", "w").write({times(3)!r})
    probe.report([*results, on_cpu(calling({source!r}), compile_flags={flags})])
    """,
    )
    assert project.forked(env=env).result == [2, 3]


def test_a_header_edited_during_the_compile_is_not_stored_as_the_old_one(project):
    project.write("change.h", times(2))
    project.write("edited.h", times(3))
    project.write("cxx", '#!/bin/sh\nexec ./ccache g++ "$@"')
    editing = '#!/bin/sh\n[ -e edited.h ] && mv edited.h change.h\nexec "$@"'
    project.write("ccache", editing).chmod(0o755)
    (project.root / "cxx").chmod(0o755)
    program(
        project,
        """
    tilelang.contrib.cc.get_cplus_compiler.cache_clear()
    probe.report(on_cpu(calling('#include "change.h"'), compile_flags=["-I."]))
    """,
    )
    assert project.forked(env={"CXX": "./cxx"}).result == 3
    assert project.entries() == []
    assert "during the compile, change.h changed" in project.reason()


def test_the_compiler_and_code_for_this_cpu_count(project):
    project.write("cxx", '#!/bin/sh\nexec g++ -DFACTOR=2 "$@"').chmod(0o755)
    program(
        project,
        f"""
    tilelang.contrib.cc.get_cplus_compiler.cache_clear()
    probe.report(on_cpu(calling({TIMES!r})))
    """,
    )
    assert project.forked(env={"CXX": "./cxx"}).result == 2
    project.edit("cxx", "=2", "=3 -march=native")
    assert project.forked(env={"CXX": "./cxx"}).result == 3
    assert project.reason().startswith("compiler for C++ changed")
    manifests = [
        Entry(path.read_bytes()).payload(".manifest") for path in project.entries("result")
    ]
    assert sum(b"CPU features" in manifest for manifest in manifests) == 1


@pytest.mark.slow
def test_tilelangs_own_headers_and_library_count(project):
    """In a copy of TileLang that is made of links, apart from what the test changes."""
    home = project.base / "site/tilelang"
    shutil.copytree(installed(), home, copy_function=os.symlink)
    version = next(name for name in os.listdir(f"{installed()}/..") if name.startswith("tilelang-"))
    (home.parent / version).symlink_to(f"{installed()}/../{version}")

    def append(name, data):
        content = (home / name).read_bytes()
        (home / name).unlink()
        (home / name).write_bytes(content + data)

    program(
        project,
        """
    from pathlib import Path

    def reason():
        try:
            with kernelcache.no_compile():
                return on_cpu(scale())
        except kernelcache.CompileForbidden as error:
            return error.reason

    probe.report(reason())
    header = Path(tilelang.__file__).with_name("src") / "tl_templates/cpp/common.h"
    text = header.read_text()
    header.unlink()
    header.write_text(text + "// patched")
    probe.report(reason())
    header.write_text(text)
    """,
    )
    program(project, "    on_cpu(scale())", "fill.py")
    project.forked("fill.py")
    env = {"PYTHONPATH": f"{home.parent}:{project.env['PYTHONPATH']}"}
    assert project.run_cached(env=env).results == [2, "tl_templates/cpp/common.h changed"]
    append("lib/libtilelang.so", b"rebuilt")
    assert project.run_cached(env=env).results[0].startswith("compiler tilelang was")


WHY = """
    def why(func, **options):
        try:
            with kernelcache.no_compile():
                tilelang.compile(func, **options)
        except kernelcache.CompileForbidden as error:
            return error.reason
        return "hit"
"""


@needs_nvcc
@pytest.mark.slow
def test_nvcc_and_its_variables_count_and_no_cubin_is_served_from_underneath(project):
    project.write("change.h", ON_GPU)
    program(
        project,
        WHY
        + """
    func, options = calling('#include "change.h"'), for_cuda() | {"compile_flags": ["-I."]}
    compile_cuda = tilelang.contrib.nvcc.compile_cuda

    @functools.wraps(compile_cuda)
    def reporting(*args, **kwargs):
        cubin = compile_cuda(*args, **kwargs)
        probe.report(b"\\0\\0\\xf7\\x42" in cubin)  # 123.5
        return cubin

    reporting._kernelcache_hook = compile_cuda  # so that it is no monkeypatch
    tilelang.contrib.nvcc.compile_cuda = reporting
    tilelang.compile(func, **options)
    os.environ["NVCC_APPEND_FLAGS"] += " -G"
    probe.report(why(func, **options))
    """,
    )
    first = project.forked(env={"NVCC_APPEND_FLAGS": "-DFACTOR=2.5f"})
    assert first.results == [
        False,
        "variable NVCC_APPEND_FLAGS was -DFACTOR=2.5f, now -DFACTOR=2.5f -G",
    ]
    assert project.forked(env={"NVCC_APPEND_FLAGS": "-DFACTOR=123.5f"}).results[0] is True


@needs_nvcc
@pytest.mark.slow
def test_ptxas_and_the_headers_of_cutlass_count(project):
    cuda, cutlass = project.base / "cuda", project.base / "cutlass"
    shutil.copytree(f"{installed()}/3rdparty/cutlass/include", cutlass)
    real = os.path.realpath(project.env.get("CUDA_HOME") or f"{shutil.which('nvcc')}/../..")
    (cuda / "bin").mkdir(parents=True)
    for name in [*os.listdir(real), *(f"bin/{name}" for name in os.listdir(f"{real}/bin"))]:
        if name not in ("bin", "bin/nvcc"):
            (cuda / name).symlink_to(f"{real}/{name}")
    shutil.copy(f"{real}/bin/nvcc", cuda / "bin")
    program(
        project,
        WHY
        + """
    from pathlib import Path

    tilelang.compile(scale(), **for_cuda())
    ptxas = Path(os.environ["CUDA_HOME"], "bin/ptxas")
    ptxas.rename("ptxas")
    ptxas.write_text("another")
    probe.report(why(scale(), **for_cuda()))
    os.replace("ptxas", ptxas)
    with open(os.environ["TL_CUTLASS_PATH"] + "/cutlass/half.h", "a") as file:
        file.write("// patched")
    probe.report(why(scale(), **for_cuda()))
    """,
    )
    run = project.run_cached(env={"CUDA_HOME": cuda, "TL_CUTLASS_PATH": cutlass})
    assert run.results == ["compiler nvcc changed", "cutlass/half.h changed"]


@needs_nvcc
@pytest.mark.slow
def test_a_cubin_made_outside_the_kernel_cache_is_kept_and_never_stale(project):
    project.write("change.h", ON_GPU.replace("FACTOR", "2"))
    program(
        project,
        """
    func, options = calling('#include "change.h"'), for_cuda() | {"compile_flags": ["-I."]}
    try:
        tilelang.JITKernel(func, **options)
    except RuntimeError as error:  # TVM passes on only the text
        probe.report(str(error))
    """,
    )
    project.forked()
    assert project.forked(env={"KERNELCACHE_ON_COMPILE": "error"}).results == []
    assert [event["outcome"] for event in project.events()] == ["compiled", "disk_hit"]
    project.edit("change.h", "2", "3")
    assert "change.h changed" in project.forked(env={"KERNELCACHE_ON_COMPILE": "error"}).result


@needs_nvcc
def test_a_callback_counts_by_what_it_is_and_reads_but_not_by_its_state(project):
    project.write("note.txt", "one")
    project.write("include/extra.h", "// one")
    project.write("settings.py", "NAME = 'extra'")
    program(
        project,
        WHY
        + """
    from pathlib import Path

    state = {"calls": 0, "seen": [], "comment": "//"}

    def postproc(code, target):
        import settings

        state["calls"] += 1
        state["seen"].append(code)
        with open("log.txt", "a") as log:
            log.write("called")
        note = Path(__file__).with_name("note.txt").read_text()
        comment = f'{state["comment"]} {note} {os.environ.get("NOTE")}'
        return f'{comment}\\n#include "{settings.NAME}.h"\\n{code}'

    options = for_cuda() | {"compile_flags": ["-Iinclude"]}
    tilelang.register_cuda_postproc(postproc)
    if not os.path.exists("log.txt"):
        tilelang.compile(scale(), **options)
        clear_memory()
    probe.report(why(scale(), **options))
    state["comment"] = "///"
    probe.report(why(scale(), **options))
    tilelang.tvm.ffi.remove_global_func("tilelang_callback_cuda_postproc")
    probe.report(why(scale(), **options))
    """,
    )
    changed = "callback cuda_postproc changed"
    expected = ["hit", changed, "callback cuda_postproc is gone"]
    assert project.forked().results == expected
    project.edit("main.py", "options = for_cuda", "other = 'code'\noptions = for_cuda")
    moved = shutil.copytree(project.root, project.base / "moved")
    assert project.forked(cwd=moved).results == expected
    (moved / "note.txt").write_text("two")
    assert project.forked(cwd=moved).results[0] == "note.txt changed"

    assert project.forked(env={"NOTE": "x"}).results[0] == "variable NOTE is now set"
    for name, old, new, reason in [
        ("include/extra.h", "one", "two", "extra.h changed"),
        ("settings.py", "extra", "other", changed),
        ("main.py", "{note} ", "{note}  ", changed),
    ]:
        project.edit(name, old, new)
        assert project.forked().results[0] == reason
        project.edit(name, new, old)


@needs_nvcc
@pytest.mark.slow
def test_code_that_a_callback_dumped_for_editing_counts_once_it_is_edited(project):
    program(
        project,
        WHY
        + """
    from pathlib import Path

    def postproc(code, target):
        if not Path("kernel.cu").exists():
            Path("kernel.cu").write_text(code)
            return code
        return Path("kernel.cu").read_text()

    tilelang.register_cuda_postproc(postproc)
    tilelang.compile(scale(), **for_cuda())
    probe.report(why(scale(), **for_cuda()))
    Path("kernel.cu").write_text("// by hand")
    probe.report(why(scale(), **for_cuda()))
    """,
    )
    assert project.forked().results == ["hit", "kernel.cu changed"]


@pytest.mark.slow
def test_what_was_registered_before_enable_is_not_cached_but_tilelangs_own_callback_is(project):
    program(
        project,
        WHY
        + """
    import sys, tvm_ffi

    name, calls = "tilelang_callback_cuda_compile", []
    usual = tvm_ffi.get_global_func(name)
    if sys.argv[1:]:
        tvm_ffi.register_global_func(name, lambda *args: usual(*args), override=True)
        tilelang.register_c_postproc(lambda code, target: calls.append(1) or code)
    kernelcache.enable()
    probe.report([why(scale(), **C), why(scale(), **for_cuda() | {"out_idx": []}), calls])
    """,
    )
    plain, late = project.run(), project.run("main.py", "registered")
    assert plain.warnings == [] and not any("enable()" in why for why in plain.result[:2])
    assert all("before kernelcache.enable()" in why for why in late.result[:2])
    assert late.result[2] == [] and late.warnings


def test_a_callback_that_cannot_be_described_costs_a_compile_and_one_warning(project):
    program(
        project,
        """
    marks = (f"// {i}" for i in range(9))
    tilelang.register_c_postproc(lambda code, target: code + next(marks))
    probe.report([on_cpu(scale()), on_cpu(scale())])
    """,
    )
    run = project.forked()
    (warning,) = run.warnings
    assert (run.result, run.compiles, project.entries()) == ([2, 2], 2, [])
    assert "marks" in warning


def test_only_real_paths_are_left_out_of_the_flags(project):
    program(
        project,
        """
    from kernelcache._inputs.programs.flags import with_paths

    flags = ["-I/a -L /b -Xcompiler=-Wall,-I/c", "-DA=-I/a -DB='x -L/b' -I/c", "-include /a/x.h"]
    probe.report([with_paths(text, lambda path: "<folder>") for text in flags])
    """,
    )
    assert project.forked().result == [
        "-I<folder> -L <folder> -Xcompiler=-Wall,-I<folder>",
        "-DA=-I/a -DB='x -L/b' -I<folder>",
        "-include <folder>",
    ]


PATCHED = """
    import sys, tvm_ffi
    from tilelang.jit.adapter.libgen import LibraryGenerator

    def rewriting(self, code):
        self.lib_code = code.replace("2.000000e+00f", FACTOR).replace("0x1p+1f", FACTOR)

    def generating(module, target, generate=tvm_ffi.get_global_func("target.build.tilelang_c")):
        return generate(module, target)

    FACTOR = "5.0f"
    if "python" in sys.argv:
        LibraryGenerator.update_lib_code = rewriting
    if "registry" in sys.argv:
        tvm_ffi.register_global_func("target.build.tilelang_c", generating, override=True)
    kernelcache.enable()
    probe.report(on_cpu(scale()))
"""


def test_a_monkeypatch_of_the_code_generator_counts(project):
    program(project, PATCHED)

    def run(*patch):
        done = project.forked("main.py", *patch)
        return done.compiles, done.result

    assert [run(), run("python"), run("python")] == [(1, 2), (1, 5), (0, 5)]
    project.edit("main.py", "5.0f", "7.0f")
    assert [run("python"), run()] == [(1, 7), (0, 2)]
    assert run("registry") == (1, 2)


REGISTRIES = """
    import sys, tvm_ffi
    from tilelang import tvm

    @T.prim_func
    def main(A: T.Tensor((8,), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            B[0] = T.sqrt(A[0] * 4)

    def lower_sqrt():
        tvm.ir.register_intrin_lowering("tirx.sqrt", "c", f=lambda call: call.args[0] * 5, level=99)

    def swap_rule():
        rule = tvm.ir.Op.get("tirx.log").get_attr("default.FLowerIntrinsic")
        tvm.ir.Op.get("tirx.sqrt").set_attr("default.FLowerIntrinsic", rule, 100)

    def set_flag():
        tvm.ir.Op.get("tirx.sqrt").reset_attr("TVectorizable")

    def set_flag_directly():
        tvm_ffi.get_global_func("ir.OpResetAttr")(tvm.ir.Op.get("tirx.sqrt"), "TVectorizable")

    def add_gemm():
        from tilelang.tileop.gemm.registry import register_gemm_impl

        register_gemm_impl("mine", "mine", lambda target: False, type("Mine", (), {}))

    def replace_pass():
        usual = tvm_ffi.get_global_func("tl.transform.Simplify")
        tvm_ffi.register_global_func("tl.transform.Simplify", lambda *a: usual(*a), override=True)

    def replace_tile_rule():
        tvm_ffi.register_global_func("tl.gemm.lower", lambda *args: None, override=True)

    def validate():
        name = "tilelang_callback_cuda_validate"
        tvm_ffi.register_global_func(name, lambda *args: None, override=True)

    def set_host_flags():
        sys.modules["tilelang.jit.adapter.tvm_ffi"].COMPILE_ARGS["options"] = ["-O0"]

    def patch_context():
        tvm.transform.PassContext.__exit__ = lambda *args: None

    def add_tool():
        from tilelang.instrumentation import session

        session.register_pass_instrumentation_tool("mine", session.PassInstrumentationTool)

    def why():
        clear_memory()
        try:
            with kernelcache.no_compile():
                return on_cpu(main)
        except kernelcache.CompileForbidden as error:
            return error.reason
"""


def test_a_change_to_tvms_registries_counts(project):
    program(
        project,
        REGISTRIES
        + """
    on_cpu(main)
    for change in sys.argv[1:]:
        probe.report(globals()[change]() or why())
    if "lower_sqrt" in sys.argv:
        probe.report(on_cpu(main))
    """,
    )
    hit, flag, rule, result = project.forked("main.py", "why", "set_flag", "lower_sqrt").results
    assert (hit, flag, result) == (2, "attributes of TVM's operators changed", 20)
    assert "has registered c.FLowerIntrinsic of tirx.sqrt" in rule
    reasons = {
        "swap_rule": "attributes of TVM's operators",
        "validate": "tilelang_callback_cuda_validate",
        "set_host_flags": "COMPILE_ARGS",
        "set_flag_directly": "attributes of TVM's operators",
        "add_gemm": "_GEMM_IMPLS",
        "patch_context": "PassContext.__exit__",
    }
    if os.path.isdir(f"{installed()}/instrumentation"):
        reasons["add_tool"] = "instrumentation tool"
    for change, reason in reasons.items():
        assert reason in project.forked("main.py", change).result


@pytest.mark.slow
def test_a_change_to_tvms_registries_counts_before_enable_too(project):
    program(
        project,
        REGISTRIES
        + """
    for change in sys.argv[1:]:
        globals()[change]()
    kernelcache.enable()
    probe.report(why())
    """,
    )
    program(project, REGISTRIES + "    on_cpu(main)", "fill.py")
    project.forked("fill.py")
    assert project.run().result == 2
    assert "c.FLowerIntrinsic" in project.run("main.py", "lower_sqrt").result
    assert "tl.transform.Simplify" in project.run("main.py", "replace_pass").result
    assert "tl.gemm.lower" in project.run("main.py", "replace_tile_rule").result


def test_the_adapter_imports_no_module_that_changes_the_compiler(project):
    """Importing `tvm.target.intrin` would register a rule that spoils `exp`."""
    program(
        project,
        """
    import sys

    @T.prim_func
    def main(a: T.Tensor((8,), "float32"), b: T.Tensor((8,), "float32")):
        b[0] = T.exp(a[0])

    probe.report([on_cpu(main), [name for name in sys.modules if name.startswith("tvm.")]])
    """,
    )
    ours, plain = project.forked().result, project.run().result
    assert ours[0] == plain[0] and set(ours[1]) <= set(plain[1])


def test_every_attribute_that_the_compiler_asks_an_operator_for_is_an_input(project):
    program(
        project,
        """
    from kernelcache._adapters.tilelang.operators import ATTRIBUTES

    probe.report(ATTRIBUTES)
    """,
    )
    folders = [f"{installed()}/src", f"{installed()}/3rdparty/tvm/src"]
    search = ["grep", "-rhoP", "--exclude-dir=relax", r'Op::GetAttrMap<[\w:]+>\("\K[^"]+']
    asked = set(subprocess.run([*search, *folders], capture_output=True, text=True).stdout.split())
    only_printed = {"TScriptPrinterName", "TScriptDtypePrintLocation"}
    assert asked and asked - only_printed <= set(project.forked().result)
