"""The same small program through each adapter.

`kernels/by_<adapter>.py` has `make(captured)`, which gives `build(k)`, and `run(kernel)`, which
gives 222 * k * captured. Each run is a fork of a process below `kernelcache run` that has imported
the library and compiled another kernel, with only that adapter on. With no GPU to launch on, CuTe
and TileLang kernels run on the CPU, and the others are read from their compiled code.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from forks import Server, new_folder
from harness import VLLM_PYTHON, VLLM_VARIABLES, Project, is_installed, with_native_libraries

FIELD = Path(__file__).parent
# Column -> the package that it needs, and the adapters that are on.
ADAPTERS = {
    "bytes": ("kernelcache", "none"),
    "jit_cache": ("cutlass", "none"),
    "cute": ("cutlass", "cute"),
    "quack": ("quack", "quack"),
    "flash_attention": ("flash_attn", "flash_attention"),
    "cute_jax": ("jax", "cute_jax"),
    "triton": ("triton", "triton"),
    "helion": ("helion", "helion,triton"),
    "tilelang": ("tilelang", "tilelang"),
    "inductor": ("torch", "inductor"),
    "aoti": ("torch", "aoti,inductor,dynamo"),
    "vllm": ("vllm", "vllm,inductor,dynamo"),
    "xla": ("jax", "xla"),
    "torch_extensions": ("torch", "torch_extensions"),
    "tvm_ffi": ("tvm_ffi", "tvm_ffi"),
    "flashinfer": ("flashinfer", "flashinfer"),
    "ninja": ("ninja", "ninja"),
    "nvcc": ("nvcc", "nvcc"),
    "cupy": ("cupy", "cupy"),
    "nvrtc": ("cuda.bindings", "nvrtc"),
    "cuda_core": ("cuda.core", "cuda_core"),
    "warp": ("warp", "warp"),
    "cutile": ("cuda.tile", "cutile"),
    "numba": ("numba", "numba"),
    "numba_cuda": ("numba_cuda", "numba_cuda"),
}
GRAPHS = ("inductor", "aoti", "vllm", "xla")
ON_NINJA = ("torch_extensions", "tvm_ffi", "flashinfer", "ninja")
ON_NVRTC = ("cupy", "nvrtc", "cuda_core", "warp")
ON_NUMBA = ("numba", "numba_cuda")
NATIVE = (*ON_NINJA, *ON_NVRTC, "nvcc", "cutile")
# Native builds and graphs take long. Without --slow, these run only the tests marked `for_all`.
_FEW = tuple(name for name in (*NATIVE, *GRAPHS, *ON_NUMBA) if name != "nvrtc")
_ONLY_SLOW = ("flashinfer", "warp", "aoti", "vllm")
# In these files, these meet the same code of ours as CuTe DSL and Triton do.
_ALSO_SLOW = {
    "test_job_goes_on": ("helion", "cute_jax", "flash_attention", "tilelang", "quack"),
    "test_needless_compile": ("helion", "cute_jax", "flash_attention"),
}
ON_CUTE = ("jit_cache", "cute", "quack", "flash_attention")
_CAN_MOUNT = subprocess.run("unshare -m true", shell=True, capture_output=True).returncode == 0
as_root = pytest.mark.skipif(os.geteuid() or not _CAN_MOUNT, reason="needs root and mounts")
# The libraries' own caches stay on, in folders that last for one test.
_OWN_FOLDERS = (
    *("CUTE_DSL_CACHE_DIR", "QUACK_HOME", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "TRITON_HOME"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HELION_CACHE_DIR", "TILELANG_CACHE_DIR"),
    *("BUILD_FOLDERS", "FLASHINFER_WORKSPACE_BASE", "CUPY_CACHE_DIR", "WARP_CACHE_PATH"),
    *("CUDA_TILE_CACHE_DIR", "VLLM_CACHE_ROOT"),
)
_MAIN = """
import os, sys
# Libraries would import these on the off chance.
if os.environ["KERNELCACHE_ADAPTERS"] not in ("cute_jax", "xla"):
    sys.modules["jax"] = None
if os.environ["KERNELCACHE_ADAPTERS"] in ("none", "cute", "tvm_ffi", "cutile"):
    sys.modules["torch"] = None
import kernelcache, probe
from situations import *
exec(sys.argv[2] if sys.argv[2:] else "")
import cfg, kernel
build, run = kernel.make(1), kernel.run

def ask(*ks):
    probe.report([run(build(k)) for k in ks])

exec(sys.argv[1] if sys.argv[1:] else "ask(1)")
"""
_WARM_UP = """
import runpy, sys
sys.argv[1:] = ["{}; [kernel.run(kernel.make(1)(99)) for _ in range(2)]"]
sys.path.insert(0, ".")
runpy.run_path("main.py")
del sys.path[0], sys.modules["cfg"], sys.modules["kernel"], sys.modules["mathlib"]
"""


def only(*adapters):
    """Marks a test that is for these columns, and not for all."""
    return pytest.mark.adapters(*adapters)


def all_but(*adapters):
    return only(*(name for name in ADAPTERS if name not in adapters))


def adapters_of(test):
    marks = [mark for mark in getattr(test, "pytestmark", ()) if mark.name == "adapters"]
    return marks[0].args if marks else tuple(ADAPTERS)


def for_all(test):
    test.is_for_all = True
    return test


def pytest_generate_tests(metafunc):
    slow = _ONLY_SLOW if hasattr(metafunc.function, "is_for_all") else (*_ONLY_SLOW, *_FEW)
    if slow != _ONLY_SLOW:
        slow += _ALSO_SLOW.get(metafunc.module.__name__, ())
    columns = [
        # One worker takes all of an adapter's tests, and so starts the only server for it.
        pytest.param(
            name, marks=[pytest.mark.xdist_group(name), *[pytest.mark.slow] * (name in slow)]
        )
        for name in adapters_of(metafunc.function)
    ]
    # In the session's scope, so that pytest runs one adapter's tests together.
    metafunc.parametrize("adapter", columns, scope="session")


class Field(Project):
    def __init__(self, base, adapter, server=None):
        super().__init__(base)
        self.adapter, self.server = adapter, server
        self.python = VLLM_PYTHON if adapter == "vllm" else sys.executable
        # The compiles that one new kernel takes. Helion's search counts as one.
        self.once = 1 + (adapter == "helion")
        shutil.copy(FIELD / f"kernels/by_{adapter}.py", self.root / "kernel.py")
        for name in ("cfg.py", "mathlib.py", "on_host.py", "in_c.py"):
            shutil.copy(FIELD / "kernels" / name, self.root)
        self.write("main.py", _MAIN)
        self.env |= {name: str(base / "own" / name) for name in _OWN_FOLDERS} | {
            "PYTHONPATH": f"{FIELD}:{self.env['PYTHONPATH']}",
            "KERNELCACHE_ADAPTERS": ADAPTERS[adapter][1],
            "CUDA_VISIBLE_DEVICES": "",
            "CUTE_DSL_ARCH": "sm_90a",
            "QUACK_ARCH": "90",
            "JAX_PLATFORMS": "cpu",
            "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
            "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        }
        if adapter in (*NATIVE, *ON_NUMBA):
            with_native_libraries(self)
        if adapter == "vllm":
            self.env |= VLLM_VARIABLES

    def fork(self, code="ask(1)", *, before="", **env):
        """`before` runs ahead of the kernel's import. Keywords are variables."""
        return self.start("main.py", code, before, env=env, popen=self.server.popen)

    def job(self, *args, **options):
        return self.fork(*args, **options).finish(timeout=120)

    def uncached(self, code):
        return self.job(code, before="without_caches()", KERNELCACHE_DISABLE=1)

    def check(self, run, result, kernels, warnings=0):
        """`kernels` is how many it compiled."""
        found = (run.result, run.compiles, len(run.warnings))
        assert found == (result, kernels * self.once, warnings), run.stderr

    def reasons(self):
        """Of the last run."""
        events = self.events()
        return "\n".join(event["reason"] for event in events if event["pid"] == events[-1]["pid"])


def start_server(base, adapter):
    first = Field(base, adapter)
    # JAX's lowering starts threads that a fork would wait for, so only CuTe DSL is warmed up.
    other = "import by_jit_cache as kernel" if adapter == "cute_jax" else "pass"
    shutil.copy(FIELD / "kernels/by_jit_cache.py", first.root)
    first.write("warm_up.py", "import jax" if adapter == "xla" else _WARM_UP.format(other))
    return Server(first, "warm_up.py", first.python)


@functools.cache
def _started(config, adapter):
    """The server, and a cache that holds the kernel for k=1."""
    server = start_server(new_folder(config), adapter)
    config.add_cleanup(server.stop)
    filled = Field(new_folder(config), adapter, server)
    filled.check(filled.job(), [222], 1)
    shutil.rmtree(filled.cache / "events-v1")
    return server, filled.cache


@pytest.fixture
def cold(adapter, pytestconfig):
    if not is_installed(ADAPTERS[adapter][0]):
        pytest.skip(f"needs {ADAPTERS[adapter][0]}")
    field = Field(new_folder(pytestconfig), adapter, _started(pytestconfig, adapter)[0])
    yield field
    for started in field.started:
        started.stop()


@pytest.fixture
def warm(cold, pytestconfig):
    shutil.copytree(_started(pytestconfig, cold.adapter)[1], cold.cache)
    return cold
