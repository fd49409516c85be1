"""Ninja builds. Most go through tvm-ffi, which is the quickest of the three to import."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from forks import Server, new_folder
from harness import Project, is_installed, needs, wait_until
from native_harness import TRUST, Tools, edit_unseen, runtime_image
from servers import program

from kernelcache._adapters.native import ninja_file
from kernelcache._inputs.files import linked
from kernelcache.adapter import Uncacheable

pytestmark = needs("ninja")

MAIN = """
import ctypes, os, sys
sys.modules["torch"] = None
import kernelcache, probe, tvm_ffi.cpp
kernelcache.enable()
here = os.getcwd()

def build():
    return ctypes.CDLL(tvm_ffi.cpp.build(
        "sum",
        sources=["a.cc", "b.cc"],
        extra_include_paths=["first", "second"],
        extra_cflags=["-isystem", f"{here}/system", *os.environ.get("FLAGS", "").split()],
        extra_ldflags=[f"-L{here}/lib", "-lmine"],
    )).sum()

if __name__ != "outer":
    probe.report(build())
"""
A = """
#include <stdint.h>
#include <deep/own.h>
#include <vendor.h>
#ifndef MORE
#define MORE 0
#endif
extern "C" int b(), mine();
extern "C" int sum() { return OWN + VENDOR + MORE + b() + mine(); }
"""


def make_library(project, number):
    project.write("lib/mine.c", f"int mine() {{ return {number}; }}")
    subprocess.run("gcc -c mine.c && ar rc libmine.a mine.o", shell=True, cwd=project.root / "lib")


def prepare(project):
    project.write("main.py", MAIN)
    project.write("a.cc", A)
    project.write("b.cc", 'extern "C" int b() { return 100; }')
    project.write("first/unused.h", "")
    project.write("second/deep/own.h", "#define OWN 1")
    project.write("system/vendor.h", "#define VENDOR 10")
    make_library(project, 1000)
    return Tools(project)


@pytest.fixture(scope="module")
def server(pytestconfig):
    """It has imported tvm-ffi, and knows the digests of the compiler."""
    if not is_installed("tvm_ffi"):
        pytest.skip("needs tvm_ffi")
    prepare(first := Project(new_folder(pytestconfig)))
    started = Server(first, "main.py")
    yield started
    started.stop()


@pytest.fixture
def tools(project, server):
    start = project.start

    def start_or_fork(*args, **options):
        return start(*args, **options) if args else start(popen=server.popen, **options)

    project.start = start_or_fork
    return prepare(project)


def test_each_input_that_ninja_would_miss_is_a_miss_that_names_it(project, tools):
    def check(result, reason, **env):
        assert (project.run(env=env).result, project.reason()) == (result, reason)

    check(1111, "first compile")
    edit_unseen(project, "second/deep/own.h", "1", "2")
    check(1112, "deep/own.h changed")
    edit_unseen(project, "system/vendor.h", "10", "20")
    check(1122, "vendor.h changed")
    project.write("first/deep/own.h", "#define OWN 3")
    assert project.run().result == 1123 and "deep" in project.reason()
    make_library(project, 2000)
    check(2123, "libmine.a changed")
    project.edit("../tools/c++", '"$@"', '"$@" -DMORE=4')
    assert project.run().result == 2127 and project.reason() == "compiler c++ changed"
    check(2127, "flag -O0 was absent, now set", FLAGS="-O0")


def test_ccache_does_not_supply_what_we_store(project):
    """Its direct mode does not notice a new header that hides another."""
    prepare(project)
    project.write("../tools/c++", f'#!/bin/sh\nexec {program("ccache")} g++ "$@"')
    main = """
        import kernelcache, probe, subprocess
        @kernelcache.jit_cache
        def build():
            subprocess.run("c++ -c -Ifirst -Isecond c.cc".split(), check=True)
            return open("c.o", "rb").read()
        probe.report(b"OWN=3" in build())
    """
    project.write("direct.py", main)
    project.write("c.cc", "#include <deep/own.h>\nchar s[] = {'O', 'W', 'N', '=', '0' + OWN};")
    # Or ccache would distrust files that are as new as these.
    project.env["CCACHE_SLOPPINESS"] = "include_file_mtime,include_file_ctime"
    assert (project.run().result, project.run("direct.py").result) == (1111, False)
    project.write("first/deep/own.h", "#define OWN 3")
    assert (project.run().result, project.run("direct.py").result) == (1113, True)


WITH_A_HEADER = """
import subprocess
run = subprocess.run
def with_header(args, **options):
    return run(args, **options | {"env": {**os.environ, "CPATH": f"{here}/shadow"}})
subprocess.run = with_header
"""


def test_a_wrapper_around_the_start_of_ninja_counts(project, tools):
    project.write("shadow/vendor.h", "#define VENDOR 20")
    project.write("patched.py", MAIN.replace("def build", f"{WITH_A_HEADER}\ndef build"))
    found = [project.run(name).result for name in ("main.py", "patched.py", "main.py")]
    assert found == [1111, 1121, 1111]


def test_a_hit_in_another_checkout_and_home_starts_no_compiler_and_no_ninja(project, tools):
    project.run()
    assert tools.compiles() == 2
    other = shutil.copytree(project.root, project.base / "elsewhere" / "other")
    project.edit("second/deep/own.h", "1", "5")  # the first checkout no longer matters
    elsewhere = {"cwd": other, "env": {"HOME": project.base / "other home"}}
    assert (project.run(**elsewhere).result, tools.take()) == (1111, [])
    (other / "system/vendor.h").write_text("#define VENDOR 30")
    assert project.run(**elsewhere).result == 1131


def test_code_that_reads_beside_its_own_path_does_not_move_but_messages_do(project, tools):
    def in_copy(name):
        other = shutil.copytree(project.root, project.base / name)
        (other / "b.cc.txt").write_text("3")
        return project.run(cwd=other).result, tools.compiles()

    start = '#include <stdio.h>\nextern "C" int b() '
    project.write("b.cc", start + '{ printf("%s:%d\\n", __FILE__, __LINE__); return 100; }')
    project.run(), tools.take()
    assert in_copy("message") == (1111, 0)
    project.write("b.cc", start + '{ return fgetc(fopen(__FILE__ ".txt", "r")) - 48; }')
    project.write("b.cc.txt", "2")
    assert (project.run().result, in_copy("other")[0]) == (1013, 1014)
    assert "uses __FILE__" in project.reason()


def test_a_file_that_assembly_embeds_counts_or_nothing_is_stored(project, tools):
    def embedding(name):
        start = r'asm(".section .rodata\n.hidden T\nT: .incbin '
        rest = r' "\n.text"); extern "C" { extern char T[]; int b() { return T[0] - 48; } }'
        project.write("b.cc", f'#define NAME "{project.root}/table"\n{start}{name}{rest}')
        for digit in "23":
            project.write("table", digit)
            shutil.rmtree(project.env["TVM_FFI_CACHE_DIR"], ignore_errors=True)
            yield project.run().result

    project.env["TVM_FFI_CACHE_DIR"] = str(project.base / "built")
    assert (list(embedding(r'\"" NAME "\""')), project.entries()) == ([1013, 1014], [])
    assert "a macro names a file for .incbin" in project.reason()
    # From the folder of the build, where the assembler runs.
    assert list(embedding(rf'\"../../{project.root.name}/table\""')) == [1013, 1014]
    assert project.reason().endswith("table changed")


def test_a_precompiled_header_that_appears_counts(project, tools):
    project.write("b.cc", '#include <first.h>\nextern "C" int b() { return FIRST; }')
    project.write("second/first.h", "#define FIRST 2")
    assert project.run().result == 1013
    project.write("old.h", "#define FIRST 3")
    command = "g++ -std=c++17 -fPIC -O2 -x c++-header old.h -o first/first.h.gch"
    subprocess.run(command.split(), cwd=project.root, check=True)
    assert project.run().result == 1014 and "first.h.gch" in project.reason()


def test_an_edited_source_compiles_alone_and_a_hit_misleads_no_plain_build(project, tools):
    project.run()
    tools.take()
    edit_unseen(project, "b.cc", "100", "200")
    assert (project.run().result, project.reason(), tools.compiles()) == (1211, "b.cc changed", 1)
    edit_unseen(project, "b.cc", "200", "100")
    assert (project.run().result, tools.compiles()) == (1111, 0)
    edit_unseen(project, "b.cc", "100", "200")
    assert project.run(env={"KERNELCACHE_ADAPTERS": "none"}).result == 1211


def test_eight_processes_build_once(project, tools):
    homes = [{"HOME": project.base / f"home {number % 2}"} for number in range(8)]
    runs = [started.finish() for started in [project.start(env=home) for home in homes]]
    assert ([run.result for run in runs], tools.compiles()) == ([1111] * 8, 2)


def test_the_compilers_of_a_killed_build_neither_block_nor_spoil_the_next(project, tools):
    tools.hold.touch()
    try:
        killed = project.start(env={"MAX_JOBS": 2})
        wait_until(lambda: sum(" -c " in line for line in tools.starts()) == 2)
        killed.stop()
        assert project.run(env={"HOLD": ""}).result == 1111
        (folder,) = (project.base / "home/.cache/tvm-ffi").iterdir()
        assert list(folder.glob("*.o")) == []  # it built where those compilers cannot write
    finally:
        tools.hold.unlink()
    tools.take()
    assert (project.run().result, tools.compiles()) == (1111, 0)


def test_a_failed_build_raises_the_librarys_error_and_stores_nothing(project, tools):
    project.edit("b.cc", "100", "oops")
    run = project.run(check=False)
    assert "RuntimeError: ninja exited with status 1" in run.stderr and "oops" in run.stderr
    assert (project.entries(), run.warnings) == ([], [])


def test_a_header_that_is_edited_during_the_build_is_not_stored(project, tools):
    tools.hold.touch()
    started = project.start()
    wait_until(lambda: any(" -c " in line for line in tools.starts()))
    project.edit("second/deep/own.h", "1", "2")
    tools.hold.unlink()
    assert (started.finish().result, project.entries()) == (1112, [])
    edit_unseen(project, "second/deep/own.h", "2", "1")
    assert project.run().result == 1111


@pytest.mark.slow
def test_a_cached_function_around_a_build_depends_on_its_headers(project, tools):
    project.write("outer.py", MAIN)
    code = "from outer import *; print(kernelcache.jit_cache(lambda: b'%d' % build())())"
    assert project.run("-c", code).stdout == "b'1111'\n"
    edit_unseen(project, "system/vendor.h", "10", "20")
    assert project.run("-c", code).stdout == "b'1121'\n"


@pytest.mark.slow
def test_a_compiler_behind_a_launcher_counts_and_so_does_a_path_in_the_code(project, tools):
    def run():
        env = {"CXX": "nice -n 1 c++", "FLAGS": f"-DDATA={project.root}/.data"}
        return project.run(env=env).result

    run()
    project.edit("../tools/c++", '"$@"', '"$@" -DMORE=4')
    assert (run(), project.reason()) == (1115, "compiler c++ changed")
    project.root = shutil.copytree(project.root, project.base / "other")
    assert run() == 1115 and project.reason().startswith("flag -DDATA was")


def test_flags_that_a_shell_computes_are_not_cached(project, tools):
    project.write("flags", "-DMORE=4")
    run = project.run(env={"FLAGS": f"`cat {project.root}/flags`"})
    assert (run.result, project.entries()) == (1115, [])
    assert "a shell decides" in run.warnings[0]


def test_a_host_with_no_compiler_uses_a_bundle_only_if_told_to(project, tools):
    project.run(env={"LIBRARY_PATH": project.base})
    project.cli("bundle", "built.bundle")
    host = runtime_image(project) | {"KERNELCACHE_DIR": project.base / "new cache"}
    project.cli("import", "built.bundle", env=host)
    refused = project.run(env=host, check=False)
    assert refused.status and "compiler c++ is absent" in refused.warnings[0]
    trusted = project.run(env=host | TRUST)
    assert (trusted.result, trusted.warnings) == (1111, [])
    (project.root / "system/vendor.h").unlink()  # that is not the toolchain's
    assert project.run(env=host | TRUST, check=False).status


def test_commands_are_read_as_ninja_reads_them(tmp_path):
    text = (
        "x = a$$b $\n    c\ny = ${x}$:$ d\nrule r\n  command = cc $y $z $in -o $out\nx = later\n"
        "build o$ 1.o: r s$ 1.c t.c | h.h\n  z = $x-own\nbuild all: r o$ 1.o\ndefault all\n"
    )
    (tmp_path / "build.ninja").write_text(text)
    theirs = subprocess.check_output(["ninja", "-t", "commands"], cwd=tmp_path, text=True)
    steps = ninja_file.parse(text).steps
    assert [step.command for step in steps] == theirs.splitlines()
    assert steps[0].sources == ["s 1.c", "t.c", "h.h"]
    with pytest.raises(Uncacheable, match="include"):
        ninja_file.parse(f"include other.ninja\n{text}")


@pytest.mark.parametrize("build_id", ["none", "sha1"])
def test_a_large_shared_library_counts_by_its_symbols(tmp_path, build_id):
    def content(name):
        (tmp_path / "l.c").write_text(f"char ballast[9 << 20] = {{1}}; int {name}() {{return 1;}}")
        subprocess.run(
            f"gcc -shared -Wl,--build-id={build_id} l.c -o l.so", shell=True, cwd=tmp_path
        )
        return linked.content(str(tmp_path / "l.so"))

    assert content("one") == content("one") != content("two")


CUDA = """
import os, sys
sys.modules["torch"] = None
import kernelcache, probe, tvm_ffi.cpp
kernelcache.enable()
probe.report(os.path.getsize(tvm_ffi.cpp.build("k", sources=["k.cu"])))
"""


@pytest.mark.slow
@needs("nvcc")
def test_another_architecture_or_toolkit_misses_and_a_moved_or_absent_one_hits(project, tools):
    project.write("main.py", CUDA)
    project.write("k.cu", "__global__ void k(int* x) { *x = 1; }")
    project.env["TVM_FFI_CUDA_ARCH_LIST"] = "9.0"
    del project.start  # a fork would remember where the toolkit is
    size = project.run().result
    assert project.run(env=runtime_image(project) | TRUST).result == size
    toolkit = project.base / "toolkit"
    shutil.copytree(os.path.realpath(project.env["CUDA_HOME"]), toolkit, symlinks=True)
    tools.take()
    assert (project.run(env={"CUDA_HOME": toolkit}).result, tools.take()) == (size, [])
    for name, reason in [
        ("include/crt/host_config.h", "toolchain file crt/host_config.h changed"),
        ("bin/ptxas", "compiler nvcc changed"),
    ]:
        with open(toolkit / name, "ab") as file:
            file.write(b"\n")
        project.run(env={"CUDA_HOME": toolkit})
        assert project.reason() == reason
    project.run(env={"TVM_FFI_CUDA_ARCH_LIST": "8.0"})
    assert project.reason() == "target was sm_90, now sm_80"


TORCH = """
import os, probe, torch
from torch.utils.cpp_extension import load_inline
SOURCE = '''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny", "built"};
PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&module); }'''
probe.report(load_inline("tiny", SOURCE, no_implicit_headers=True).__doc__)
"""


@needs("torch")
@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_torch_after_a_killed_build_and_on_a_host_with_no_compiler(project, where):
    """Up to torch 2.13, torch's own lock would hang the second run. A GPU host may have one."""
    tools = Tools(project)
    project.write("main.py", TORCH)
    tools.hold.touch()
    try:
        killed = project.start("-m", "kernelcache", "run", "--", sys.executable, "main.py")
        wait_until(lambda: killed.process.poll() or any(" -c " in line for line in tools.starts()))
        assert killed.process.poll() is None, killed.so_far()
        killed.stop()
        assert project.run_cached(env={"HOLD": ""}).result == "built"
    finally:
        tools.hold.unlink()
    assert project.run_cached(env=runtime_image(project) | TRUST).result == "built"
    assert project.events()[-1]["outcome"] == "disk_hit"


LOAD_EACH = "[spec.build_and_load() for spec in specs]"
FLASHINFER = """
import ctypes, pathlib, probe
from flashinfer.jit import build_jit_specs, gen_jit_spec
here = pathlib.Path.cwd()
specs = [gen_jit_spec(name, [here / "b.cc"], extra_ldflags=[f"-L{here}"]) for name in "xy"]
specs[1].extra_cflags.append("-Db=c")
build_jit_specs(specs)
specs[0].build()
x, y = (ctypes.CDLL(str(spec.jit_library_path)) for spec in specs)
probe.report([x.b(), y.c()])
"""


@pytest.mark.slow
@needs("flashinfer", "nvcc")
def test_flashinfer_builds_many_modules_at_once_and_each_is_an_entry(project, tools):
    project.write("main.py", FLASHINFER)
    project.write("libcuda.so", "/* There is no driver to link. */")
    project.env["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    assert (project.run_cached().result, tools.compiles()) == ([100, 100], 2)
    project.cli("bundle", bundle := project.base / "built.bundle")
    moved = Path(shutil.move(project.root, project.base / "moved"))
    host = runtime_image(project) | TRUST | {"CUDA_HOME": None, "KERNELCACHE_READ_ONLY": bundle}
    host["KERNELCACHE_DIR"] = project.base / "new cache"
    # Images of inference servers forbid FlashInfer's compiles, and SGLang moves its folder.
    host |= {"FLASHINFER_DISABLE_JIT": 1, "FLASHINFER_WORKSPACE_BASE": project.base / "sglang"}
    assert project.run_cached(cwd=moved, env=host).result == [100, 100]
    host["FLASHINFER_WORKSPACE_BASE"] = project.base / "empty"
    (moved / "main.py").write_text(FLASHINFER.replace("build_jit_specs(specs)", LOAD_EACH))
    assert project.run_cached(cwd=moved, env=host).result == [100, 100]
    (moved / "b.cc").write_text("")
    assert "MissingJITCacheError" in project.run_cached(cwd=moved, env=host, check=False).stderr
