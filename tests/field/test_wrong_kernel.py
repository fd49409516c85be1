"""No adapter serves a kernel that a fresh compile would not give."""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from field_harness import (  # noqa: F401
    GRAPHS,
    NATIVE,
    ON_CUTE,
    ON_NINJA,
    ON_NUMBA,
    ON_NVRTC,
    all_but,
    as_root,
    cold,
    for_all,
    only,
    pytest_generate_tests,
    warm,
)

from kernelcache._model.entry import Entry


@for_all
def test_an_edited_helper(warm):
    warm.edit("mathlib.py", "2 *", "3 *")
    warm.check(warm.job(), [333], 1)


def test_an_edited_attribute_of_a_module(warm):
    warm.edit("cfg.py", "111", "222")
    warm.check(warm.job(), [444], 1)


def test_a_variable_read_on_import_or_by_the_kernel(warm):
    warm.check(warm.job(TILE=2), [444], 1)
    warm.check(warm.job(BOOST=3), [666], 1)


TWINS = """
import twin
kernels = [kernel.make(1)(1), kernel.make(3)(1), twin.make(1)(1)]
probe.report([run(one) for one in kernels * 2])
"""


def test_closures_and_modules_with_one_name_each_run_their_own_code(warm):
    warm.write("twin.py", (warm.root / "kernel.py").read_text().replace("cfg.N", "cfg.N * 5"))
    for compiled in (2, 0):
        warm.check(warm.job(TWINS), [222, 666, 1110] * 2, compiled)


BOX = "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Box: k: int"
ALIKE = "[1, 1.0, True, 0.0, -0.0, (1,), (True,), Box(1), Box(True)]"


def test_arguments_that_compare_equal(warm):
    warm.write("box.py", BOX)
    found = warm.job(f"from box import Box; ask(*{ALIKE})").result
    assert [len(set(found[a:b])) for a, b in ((0, 3), (3, 5), (5, 7), (7, 9))] == [3, 2, 2, 2]
    warm.check(warm.job(f"from box import Box; ask(*{ALIKE}[::-1])"), found[::-1], 0)


@all_but("tilelang", "numba", *ON_NINJA, *GRAPHS)
def test_another_gpu(warm):
    variable = (
        "ARCH"
        if warm.adapter in ("triton", "helion", "numba_cuda", *NATIVE)
        else "KERNELCACHE_TARGET"
    )
    run = warm.job(**{variable: 80})
    assert (run.result, run.compiles > 0) == ([222], True)
    first = "sm_90" if warm.adapter in ("warp", "cutile", "numba_cuda") else "sm_90a"
    assert f"target was {first}, now sm_80" in warm.reasons()
    warm.check(warm.job(), [222], 0)


FOR_THIS_CPU = "probe.compiled() or subprocess.run(['true', '-march=native'])"


def with_avx(field):
    """The entries that hold host code which an old CPU cannot run."""
    found, listings = [], 0
    for path in field.entries("result"):
        entry = Entry(path.read_bytes())
        for name in filter(entry.__contains__, ("object", "data", "kernel_lib.so")):
            data = entry.payload(name)
            (field.base / "code").write_bytes(data[data.index(b"\x7fELF") :])
            listing = subprocess.check_output(["objdump", "-d", field.base / "code"], text=True)
            listings += "ret" in listing
            found += [path] * ("\tv" in listing)  # AVX instructions, and no others, start with v
    assert listings
    return found


@as_root
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="knows only x86's instructions")
@all_but("triton", "helion", *NATIVE, *GRAPHS, *ON_NUMBA)
def test_an_older_cpu_gets_no_code_that_was_made_for_this_one(warm):
    if warm.adapter == "bytes":
        warm.edit("kernel.py", "probe.compiled()", FOR_THIS_CPU)
        warm.edit("kernel.py", "import cfg", "import cfg, subprocess")
        warm.job()
    unfit = warm.entries("result") if warm.adapter == "bytes" else with_avx(warm)
    warm.write("cpuinfo", "flags : sse2")
    assert warm.job(before="mount('--bind', 'cpuinfo', '/proc/cpuinfo')").result == [222]
    assert not [path for path in unfit if path.name.endswith(warm.events()[-1]["entry"])]


FLAGS = {
    "triton": ("TRITON_DISABLE_LINE_INFO", 1),
    "helion": ("TRITON_DISABLE_LINE_INFO", 1),
    **dict.fromkeys(("tilelang", *ON_NINJA), ("LD_RUN_PATH", "/opt/lib")),
    "xla": ("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
    "aoti": ("AOTI_RUNTIME_CHECK_INPUTS", 1),
    "vllm": ("VLLM_PP_LAYER_PARTITION", 3),
    "nvcc": ("NVCC_APPEND_FLAGS", "-O1"),
    **dict.fromkeys(ON_NUMBA, ("NUMBA_OPT", 1)),
}


@all_but("bytes", "cutile", "inductor", *ON_NVRTC)
def test_a_flag_in_a_variable_is_a_miss_that_names_it(warm):
    name, value = FLAGS.get(warm.adapter, ("CUTE_DSL_COMPILER_OPT", "opt-level=1"))
    run = warm.job(**{name: value})
    assert (run.result, run.compiles > 0) == ([222], True)
    named = "numba's setting OPT " if warm.adapter in ON_NUMBA else f"variable {name} "
    assert named in warm.reasons()


def linked_copy(package, site):
    """An installation of links. Returns the package's folder."""
    spec = importlib.machinery.PathFinder.find_spec(package, [*sys.path, f"{sys.prefix}/native"])
    folder = Path(spec.submodule_search_locations[0])
    installed = next(above for above in folder.parents if any(above.glob("*.dist-info")))
    top = folder.relative_to(installed).parts[0]
    shutil.copytree(installed / top, site / top, copy_function=os.symlink)
    for info in installed.glob(f"{top}*.dist-info"):
        (site / info.name).symlink_to(info)
    return site / folder.relative_to(installed)


@only("triton", "helion")
def test_another_ptxas_is_a_miss_that_names_it(warm):
    home = importlib.util.find_spec("triton").submodule_search_locations[0]
    wrapper = warm.write("ptxas", f'#!/bin/sh\nexec {home}/backends/nvidia/bin/ptxas "$@"\n')
    wrapper.chmod(0o755)
    run = warm.job(TRITON_PTXAS_PATH=wrapper)
    assert (run.result, run.compiles, warm.reason()) == ([222], 1, "compiler ptxas changed")


PATCHED = {
    "triton": ("triton", "compiler/code_generator.py"),
    "helion": ("helion", "_compiler/generate_ast.py"),
    **dict.fromkeys(ON_NUMBA, ("numba", "core/typeinfer.py")),
}


@pytest.mark.slow
@all_but("bytes", "tilelang", *NATIVE, *GRAPHS)
def test_a_library_that_moves_hits_and_one_that_is_patched_misses(warm):
    package, name = PATCHED.get(warm.adapter, ("cutlass", "cute/core.py"))
    folder = linked_copy(package, warm.base / "site")
    first = f"sys.path.insert(0, {str(folder.parent)!r})"
    code = f"ask(1); assert sys.modules[{package!r}].__file__.startswith({str(folder)!r})"
    warm.check(warm.run_cached("main.py", code, first, env={"PYTHONHASHSEED": 7}), [222], 0)
    text = (folder / name).read_text()
    (folder / name).unlink()
    (folder / name).write_text(f"{text}\nPATCHED = True\n")
    os.utime(folder / name, (1, 1))  # or it could pass for an edit made while the program ran
    assert warm.run_cached("main.py", code, first).compiles == 1
    assert f"compiler {package} was" in warm.reasons()


def test_a_file_edited_after_its_import_poisons_nothing(cold):
    source = (cold.root / "kernel.py").read_text()
    edited = source.replace("cfg.N", "cfg.N * 5")
    # Some DSLs compile the text that was imported, and others the new one.
    assert cold.job(f"open('kernel.py', 'w').write({edited!r}); ask(1)").result in ([222], [1110])
    assert cold.job().result == [1110]
    cold.write("kernel.py", source)
    assert cold.job().result == [222]


def test_a_constant_reassigned_between_two_calls_poisons_nothing(warm):
    assert warm.job("ask(1); cfg.N = 5; ask(2)").results == [[222], [20]]
    warm.check(warm.job("ask(2)"), [444], 1)


# As IPython does: the text of a cell is in linecache, and in no file.
NOTEBOOK = """
import linecache
for number, factor in enumerate({factors}):
    name = f"<cell {{number}}>"
    text = open("kernel.py").read().replace("cfg.N", f"cfg.N * {{factor}}")
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    exec(compile(text, name, "exec"))
    probe.report(run(make(1)(1)))
"""


def test_a_notebook_redefines_the_kernel(cold):
    assert cold.job(NOTEBOOK.format(factors=[2, 3])).results == [444, 666]
    assert cold.job(NOTEBOOK.format(factors=[3, 2])).results == [666, 444]


CALLS = """
def attempt(*args, **keywords):
    try:
        return run(build(), *args, **keywords)
    except Exception as error:
        return [type(error).__name__, str(error)]

probe.report([attempt(), attempt(2.0), attempt(times=3.0), attempt(dtype="int32"), attempt(no=1)])
"""


@only(*ON_CUTE)
def test_a_hit_takes_and_checks_arguments_as_a_fresh_kernel_does(warm):
    fresh = warm.uncached(CALLS)
    assert fresh.compiles and fresh.result[:3] == [222, 444, 666]
    assert "float32" in fresh.result[3][1] and fresh.result[4][0] == "TypeError"
    warm.check(warm.job(CALLS), fresh.result, 0)
