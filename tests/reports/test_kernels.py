"""`show`, `diff`, `ls --resources` and `report` on kernels from the real compilers."""

import json
import re
import shutil
import sys

import pytest
import tilelang_harness
import triton_harness
from command_line import cli, data, in_terminal
from harness import TESTS, needs

import kernelcache
from kernelcache._reports.kernels import changes

project = triton_harness.project
FIGURES = ("registers", "spills", "spill_loads", "stack", "shared")

CUDA = """
template <class T> __device__ void reverse(T* x) {
    T a[64];
#pragma unroll
    for (int i = 0; i < 64; i++) a[i] = ((volatile T*)x)[i * threadIdx.x];
#pragma unroll
    for (int i = 0; i < 64; i++) ((volatile T*)x)[i] = a[63 - i] * a[i];
}
extern "C" __global__ void __launch_bounds__(1024, 2) spilling(double* x) { reverse(x); }
extern "C" __global__ void indexing(float* x, int i) {
    __shared__ float s[100];
    float a[400];
    for (int k = 0; k < i; k++) a[k] = x[k];
    s[i] = x[0];
    __syncthreads();
    x[1] = a[(int)s[3]];
}
"""
SOFTMAX = """
    no_gpu()

    @triton.jit
    def softmax(x, N: tl.constexpr):
        i = tl.arange(0, N)
        a = tl.load(x + i)
        tl.store(x + i, a / tl.sum(tl.exp(a)))

    @triton.jit
    def softmax_backward(x):
        tl.store(x, 1.0)

    def build(n, **options):
        return softmax.warmup(Pointer(), n, grid=(1,), **options)
"""
CUTE = """
    import sys
    sys.modules.update(torch=None, jax=None)
    import cutlass, cutlass.cute as cute, hashlib, probe, re

    class Scale:
        @cute.kernel
        def kernel(self, x: cute.Tensor):
            x[cute.arch.thread_idx()[0]] = x[0] * 3.0

        @cute.jit
        def __call__(self, x: cute.Tensor):
            self.kernel(x).launch(grid=[1, 1, 1], block=[32, 1, 1], smem=4096)

    x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (32,))
    kernel = cute.compile(Scale(), x, options=" ".join(sys.argv[1:]))
    (binary,) = re.findall("@kernels_binary[(].*", str(kernel.ir_module))
    probe.report([hashlib.sha256(binary.encode()).hexdigest(), kernel.__ptx__])
"""


def said_by_ptxas(log):
    found = {}
    for part in log.split("Compiling entry function '")[1:]:
        words = (
            "registers",
            "bytes spill stores",
            "bytes spill loads",
            "bytes stack",
            "bytes smem",
        )
        matches = (re.search(rf"(\d+) {word}", part) for word in words)
        found[part.partition("'")[0]] = [int(match[1]) if match else 0 for match in matches]
    return found


def figures(kernels):
    return {kernel["kernel"]: [kernel[name] for name in FIGURES] for kernel in kernels}


def changed_lines(patch):
    return [line for line in patch.splitlines() if re.match(r"[-+](?!-- |\+\+ )", line)]


def store(op, content):
    kernelcache.compile_and_cache(op, lambda: content, op=op)


def nvcc(project, *flags):
    project.write("k.cu", CUDA)
    run = project.spawn("nvcc", "k.cu", "-o", "made", "-Xptxas=-v", *flags).finish()
    return (project.root / "made").read_bytes(), run.stderr + run.stdout


@needs("nvcc")
@pytest.mark.parametrize(
    "arch",
    ["sm_90", *(pytest.param(a, marks=pytest.mark.slow) for a in ("sm_80", "sm_100", "sm_120"))],
)
def test_resources_are_those_that_ptxas_reports(project, arch):
    cubin, log = nvcc(project, "-cubin", f"-arch={arch}")
    store("bare", cubin)
    expected, kernels = said_by_ptxas(log), data("show", "bare")["kernels"]
    assert figures(kernels) == expected and {kernel["arch"] for kernel in kernels} == {arch}
    assert expected["spilling"][1] > 0 and expected["indexing"][3:] == [1600, 400]
    assert [row["kernel"] for row in data("ls", "--spills")] == ["spilling"]
    assert [row["kernel"] for row in data("ls", "--resources")] == ["spilling", "indexing"]
    assert [row["kernel"] for row in data("ls", "--sort", "SHARED")] == ["indexing", "spilling"]
    assert "no PTX" in (said := cli("show", "bare", "--ptx", status=1)) and "-gencode" in said
    # A cubin that is cut or scrambled is no reason for a traceback.
    for index in range(0, 64, 2):
        store(f"broken{index}", cubin[:index] + b"\xff\x7f" + cubin[index + 2 :])
        cli("show", f"broken{index}")


@needs("nvcc", "triton")
def test_an_object_with_compressed_code_and_a_host_without_the_tools(project):
    project.write("k.cu", CUDA)
    flags = ["k.cu", "-c", "-o", "k.o", "-arch=sm_90", "-Xfatbin=-compress-all", "-Xptxas=-v"]
    wrapper = "from kernelcache._adapters.native.nvcc import main; main()"
    run = project.run("-c", wrapper, *flags, env=project.plain)
    assert figures(data("show", "k.cu")["kernels"]) == said_by_ptxas(run.stderr + run.stdout)
    assert ".entry spilling" in cli("show", "k.cu", "--ptx")
    assert "STL" in cli("show", "k.cu", "--sass")
    assert "no IR" in cli("show", "k.cu", "--ir", status=1)

    project.write("triton/__init__.py", "")  # hides the real one
    if not shutil.which("cuobjdump", path="/usr/local/cuda/bin"):
        env = project.plain | {"PATH": "/nowhere", "CUDA_HOME": None, "CUDA_PATH": None}
        for command in (["show", "k.cu", "--sass"], ["ls", "--spills", "--json"]):
            failed = project.cli(*command, env=env, check=False)
            assert failed.status == 1 and "cuobjdump was not found. Install" in failed.stderr


@pytest.mark.dsl
@needs("triton")
def test_an_author_edits_a_triton_kernel(project):
    project.program(
        SOFTMAX,
        """
        kernel = build(128)
        build(256)
        softmax_backward.warmup(Pointer(), grid=(1,))
        report([kernel.asm["ptx"], kernel.asm["ttgir"], kernel.metadata.shared])
        """,
    )
    project.run()
    assert data("show", "softmax")["key"].startswith("N=256")
    assert data("show", " BACK ")["op"] == "main.softmax_backward"
    assert "no earlier version for the same arguments" in cli("diff", "softmax", status=1)

    project.edit("main.py", "a = tl.load(x + i)", "# moved\n    a = tl.load(x + i) + 7")
    project.edit("main.py", "build(256)\n", "")
    ptx, ir, shared = project.run().result
    assert cli("show", "softmax", "--ptx") == ptx.rstrip("\n") + "\n"
    assert cli("show", "softmax", "--ir") == ir.rstrip("\n") + "\n"
    assert data("show", "softmax")["kernels"][0]["shared"] == shared > 0
    assert "argument" not in (said := cli("diff", "softmax"))
    assert said.startswith("source of main.softmax changed\n")
    for flag, most in (("--ir", 8), ("--ptx", 8), ("--sass", 80)):
        lines = changed_lines(cli("diff", "softmax", flag))
        assert 0 < len(lines) <= most and not re.search(r"loc\b|/\*[0-9a-f]{4}", "".join(lines))
    assert "\x1b[" in in_terminal(project, "show", "softmax", "--sass")
    assert "\x1b[3" not in in_terminal(project, "show", "softmax", "--ptx", NO_COLOR="1")

    cli("show", "softmax", "--extract", project.root / "my files")
    assert (project.root / "my files/softmax.ptx").read_text() == ptx
    assert "MUFU.EX2" in (project.root / "my files/main.softmax.sass").read_text()
    assert "cannot extract" in cli(
        "show", "softmax", "--extract", project.root / "main.py", status=1
    )

    project.edit("main.py", "no_gpu()", "no_gpu()\n")
    project.run()
    said = cli("diff", "softmax", "--ir", "--ptx", "--sass")
    assert said.count(" is the same.") == 3 and "unchanged: registers" in said


@needs("triton")
@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_manuals_recipe_fails_on_a_new_spill(project):
    manual = (TESTS.parent / "docs/kernels.md").read_text()
    recipe = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[-1]
    recipe = recipe.replace("$(mktemp -d)", str(project.cache))
    recipe = f'set -e; kernelcache() {{ {sys.executable} -m kernelcache "$@"; }}\n{recipe}'

    def passes():
        return project.spawn("bash", "-c", recipe).finish(check=False).status == 0

    project.write("known-spills.json", "[]")
    project.program(SOFTMAX, "build(4096)", name="warmup.py")
    assert passes()
    project.edit("warmup.py", "build(4096)", "build(4096, maxnreg=24)")
    assert not passes()
    (spill,) = json.loads((project.root / "spills.json").read_text())
    assert re.search(rf"registers \d+ → 24, spills 0 → {spill['spills']} B", cli("diff", "softmax"))
    change = {"name": "spills", "old": 0, "new": spill["spills"], "kernel": "softmax"}
    assert change in data("diff", "softmax")
    shutil.copy(project.root / "spills.json", project.root / "known-spills.json")
    assert passes()


@pytest.mark.slow
@needs("triton")
def test_an_amd_kernel(project):
    project.program(SOFTMAX, "report(build(1024).asm['amdgcn'])")
    assembly = project.run(env={"ARCH": "gfx942"}).result
    (kernel,) = data("show", "softmax")["kernels"]
    assert f"; NumVgprs: {kernel['registers']}\n" in assembly and kernel["arch"] == "gfx942"
    assert "s_endpgm" in cli("show", "softmax", "--sass")
    assert "AMD" in cli("show", "softmax", "--ptx", status=1)


@pytest.mark.dsl
@needs("cutlass", "triton")
def test_a_cute_kernels_ptx_needs_no_bypass(project):
    project.write("main.py", CUTE)
    cached = project.run()
    binary, ptx = project.run("main.py", "--keep-ptx", env=project.plain).result
    assert cached.result[0] == binary
    assert cli("show", "Scale", "--ptx").strip() == ptx.strip("\0\n")
    assert '"arith.mulf"' in cli("show", "Scale", "--ir") and "FMUL" in cli(
        "show", "Scale", "--sass"
    )
    assert [kernel["shared"] for kernel in data("ls", "--resources")] == [4096]
    assert not list(project.root.glob("*.mlir")) and len(list(project.root.glob("*.ptx"))) == 1

    cli("bundle", bundle := project.base / "a.bundle", "Scale")
    for path in project.entries("sources"):
        path.unlink()
    assert "KERNELCACHE_RECOMPILE" in cli("show", "Scale", "--ptx", status=1)
    assert data("show", "Scale")["kernels"][0]["registers"] > 0
    cli("import", bundle)
    assert ".entry" in cli("show", "Scale", "--ptx")


@pytest.mark.slow
@needs("tilelang", "nvcc")
def test_a_tilelang_kernel(project):
    tilelang_harness.prepare(project)
    tilelang_harness.program(
        project,
        """
    @T.prim_func
    def reverse(x: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=128):
            s = T.alloc_shared((256,), "float32")
            T.copy(x, s)
            for i in T.Parallel(256):
                x[i] = s[255 - i]

    tilelang.compile(reverse, target={"kind": "cuda", "arch": "sm_90a"})
    """,
    )
    project.run()
    shown = json.loads(project.cli("show", "reverse", "--ir", "--ptx", "--sass", "--json").stdout)
    assert [(one["kernel"], one["shared"]) for one in shown["kernels"]] == [
        ("reverse_kernel", 1024)
    ]
    assert "__global__" in shown["ir"] and ".entry reverse_kernel" in shown["ptx"]
    assert "STS" in shown["sass"]


def test_a_diff_hides_renumbering_but_not_a_swapped_operand():
    old = "%0 = load %a\n%1 = load %b\n%2 = sub %0, %1\nstore %2\n"
    shifted = "%0 = barrier\n%1 = load %a\n%2 = load %b\n%3 = sub %1, %2\nstore %3\n"
    assert changed_lines(changes.unified(old, shifted, "mlir", ("a", "b"))) == ["+%0 = barrier"]
    swapped = changes.unified(old, old.replace("%0, %1", "%1, %0"), "mlir", ("a", "b"))
    assert changed_lines(swapped) == ["-%2 = sub %0, %1", "+%2 = sub %1, %0"]


def test_a_stage_stays_text():
    store("odd", b".version 8.0\n\t// \x1b[2J [bold]\n")
    assert cli("show", "odd", "--ptx") == ".version 8.0\n\t// \\x1b[2J [bold]\n"
    assert "holds no cubin" in cli("show", "odd", "--sass", status=1)


def test_diff_names_a_file_that_the_compile_read(project):
    project.write("n.txt", "1")
    project.write(
        "main.py",
        """
        import kernelcache

        @kernelcache.jit_cache
        def read():
            return open("n.txt", "rb").read()

        read()
        """,
    )
    project.run()
    project.write("n.txt", "22")
    project.run()
    assert cli("diff", "read").startswith("n.txt changed\n")


def test_why_leads_with_the_cause():
    @kernelcache.jit_cache
    def build(**fields):
        return b""

    fields = {f"field_{index:02}": index for index in range(99)}
    build(**fields), build(**fields | {"field_98": -1})
    brief = cli("why", "-n", 1)
    assert brief.splitlines()[0].endswith("argument field_98 was 98, now -1") and len(brief) < 400
    assert "field_97=97" in cli("why", "-n", 1, "--verbose")
