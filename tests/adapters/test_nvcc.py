"""The program kernelcache-nvcc."""

import shutil
import subprocess
import sys

import pytest
from harness import needs, wait_until
from native_harness import TRUST, Tools, edit_unseen, runtime_image

pytestmark = needs("nvcc")

KERNEL = '#include "n.h"\nextern "C" __global__ void fill(int* x) { int unused; *x = N; }\n'


@pytest.fixture
def tools(project):
    """The program is written as pip writes it, so that a checkout needs no install."""
    tools = Tools(project)
    program = tools.folder / "kernelcache-nvcc"
    program.write_text(
        f"#!{sys.executable}\nfrom kernelcache._adapters.native.nvcc import main\nmain()\n"
    )
    program.chmod(0o755)
    project.env["_KERNELCACHE_NVCC"] = str(tools.folder / "nvcc")
    project.write("k.cu", KERNEL)
    project.write("my headers/n.h", "#define N 111")
    return tools


def nvcc(project, *words, check=True, **options):
    return project.spawn(project.base / "tools/kernelcache-nvcc", *words, **options).finish(check)


def test_a_hit_in_another_checkout_gives_the_object_the_depfile_and_the_warnings(project, tools):
    def compile(root, output):
        words = [root / "k.cu", "-c", "-o", output, "-MD", "-MF", "k.d", f"-I{root}/my headers"]
        run = nvcc(project, *words, cwd=root)
        return (root / output).read_bytes(), (root / "k.d").read_text(), run.stderr

    other = shutil.copytree(project.root, project.base / "other")
    code, depfile, warnings = compile(project.root, "k.o")
    assert "unused" in warnings and "my\\ headers/n.h" in depfile and tools.compiles() == 1
    moved = [text.replace(str(project.root), str(other)) for text in (depfile, warnings)]
    assert compile(other, "j.o") == (code, "j" + moved[0][1:], moved[1])
    assert tools.take() == []


def test_deepgemm_is_pointed_at_it_and_a_host_without_nvcc_can_follow(project, tools):
    """These are DeepGEMM's commands. It needs a GPU to give them itself."""
    script = """$DG_JIT_NVCC_COMPILER --version && cd "$0" &&
        $DG_JIT_NVCC_COMPILER $PWD/k.cu --cubin --output-file $PWD/k.cubin \
        --gpu-architecture=sm_90a --ptxas-options=--verbose --include-path "$1" """

    def deepgemm(folder, **env):
        (project.base / folder).mkdir()
        shutil.copy(project.root / "k.cu", project.base / folder)
        words = ["sh", "-c", script, project.base / folder, project.root / "my headers"]
        return project.cli("run", "--", *words, env=env, check=False)

    chosen = {"_KERNELCACHE_NVCC": None, "DG_JIT_NVCC_COMPILER": tools.folder / "nvcc"}
    first = deepgemm("a", **chosen)
    assert "release" in first.stdout and "registers" in first.stderr and len(tools.take()) == 2
    (tools.folder / "nvcc").unlink()
    host = chosen | {"PATH": f"{tools.folder}:{runtime_image(project)['PATH']}"}
    refused = deepgemm("b", **host)
    assert refused.status == 127 and "compiler nvcc is absent" in refused.warnings[0]
    trusted = deepgemm("c", **host, **TRUST)
    assert (trusted.status, trusted.stdout) == (0, first.stdout), trusted.stderr
    assert (project.base / "c/k.cubin").read_bytes() == (project.base / "a/k.cubin").read_bytes()


def test_an_edited_header_misses_and_an_error_is_nvccs_own(project, tools):
    words = ["-ptx", "k.cu", "-I", "my headers"]
    nvcc(project, *words)
    edit_unseen(project, "my headers/n.h", "111", "222")
    nvcc(project, *words)
    assert "222" in (project.root / "k.ptx").read_text() and project.reason() == "n.h changed"
    entries = project.entries()
    project.edit("my headers/n.h", "222", "oops")
    ours = nvcc(project, *words, check=False)
    plain = project.spawn("nvcc", *words).finish(check=False)
    assert (ours, project.entries()) == (plain, entries) and "oops" in ours.stderr


@pytest.mark.parametrize(
    "words",
    [
        "k.cu -o k",
        "-E k.cu",
        "-c k.cu k.cu",
        "-c --keep k.cu",
        "-c k.cu -Xcompiler -MMD",
        "-ptx k.cu -o /dev/stdout",
        "-c missing.cu",
    ],
)
def test_anything_else_goes_to_nvcc_unchanged(project, tools, words):
    (tools.folder / "nvcc").write_text('#!/bin/sh\necho "$@"; exit 3')
    run = nvcc(project, *words.split(), check=False)
    assert (run.status, run.stdout, project.events()) == (3, f"{words}\n", [])


@pytest.mark.slow
def test_eight_processes_build_once_after_a_killed_one(project, tools):
    command = [tools.folder / "kernelcache-nvcc", "k.cu", "-cubin", "-Imy headers", "-o"]
    tools.hold.touch()
    try:
        killed = project.spawn(*command, "killed.cubin")
        wait_until(tools.starts)
        others = [project.spawn(*command, f"{n}.cubin", env={"HOLD": ""}) for n in range(8)]
        killed.stop()
        [started.finish() for started in others]
    finally:
        tools.hold.unlink()
    assert tools.compiles() == 2
    assert subprocess.run(["cmp", "0.cubin", "7.cubin"], cwd=project.root).returncode == 0
