"""A real FlashInfer module, built cold and then on a new host at another path, beside ccache.

The argument names the module: page, norm or cascade. It needs nvcc and ccache, and no GPU.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import environment, measure

# Where `tests/run --slow` installs FlashInfer.
SLOW = os.path.join(sys.prefix, "slow")
# It counts real compiles, since ccache runs nvcc only to preprocess on a hit.
NVCC = """#!/bin/sh
echo "$*" >>"$COMPILES"
exec {} "$@"
"""


def child(name):
    import probe

    module = importlib.import_module(f"flashinfer.jit.{name}")
    started, before = time.perf_counter(), sum(os.times()[:4])
    getattr(module, f"gen_{name}_module")().build()
    probe.report([time.perf_counter() - started, sum(os.times()[:4]) - before])


def build(what, name, base, host, *launcher, **variables):
    """`host` holds the package, the home and the cache."""
    shutil.rmtree(host / "home", ignore_errors=True)
    (base / "compiles").write_text("")
    wall, cpu = measure(
        *launcher,
        *(__file__, "child", name),
        path=[host / "site", SLOW],
        HOME=host / "home",
        COMPILES=base / "compiles",
        CUDA_HOME=os.environ.get("CUDA_HOME", "/usr/local/cuda"),
        FLASHINFER_CUDA_ARCH_LIST="9.0a",
        FLASHINFER_NVCC=base / "nvcc",
        FLASHINFER_EXTRA_LDFLAGS=f"-L{base}",
        **variables,
    )
    compiles = (base / "compiles").read_text().split().count("-c")
    print(f"{what:44}{wall:8.2f} s {cpu:8.2f} s {compiles:9}", flush=True)


def main(name="page"):
    sys.path.append(SLOW)
    spec = importlib.util.find_spec("flashinfer")
    if not (spec and shutil.which("nvcc") and shutil.which("ccache")):
        print("Skipped: it needs FlashInfer, nvcc and ccache.")
        return
    print(f"{f'FlashInfer, {name}':44}{'wall':>10} {'CPU':>10} {'compiles':>9}")
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        first, second, bundle = base / "first", base / "second", base / "kernels.bundle"
        # As it is installed. A project's own headers that use __FILE__ would be tied to their path.
        for installed in Path(spec.origin).parents[1].glob("flashinfer*"):
            shutil.copytree(installed, first / "site" / installed.name)
        (base / "libcuda.so").write_text("/* There is no driver to link. */")
        (base / "nvcc").write_text(NVCC.format(shutil.which("nvcc")))
        (base / "nvcc").chmod(0o755)
        ours = ("-m", "kernelcache", "run", "--", sys.executable)
        ccache = {"FLASHINFER_NVCC_LAUNCHER": "ccache", "CCACHE_DIR": base / "ccache"}

        def for_moves(host):
            return ccache | {"CCACHE_BASEDIR": host, "CCACHE_NOHASHDIR": 1}

        build("Cold, no cache", name, base, first)
        build("Cold, ours", name, base, first, *ours, KERNELCACHE_DIR=first / "cache")
        build("Cold, ccache", name, base, first, **for_moves(first))
        command = [sys.executable, "-m", "kernelcache", "bundle", bundle]
        env = environment(KERNELCACHE_DIR=first / "cache")
        subprocess.run(command, env=env, check=True, capture_output=True)
        shutil.rmtree(first / "cache")
        first.rename(second)
        layer = {"KERNELCACHE_DIR": second / "cache", "KERNELCACHE_READ_ONLY": bundle}
        build("Another path, our bundle", name, base, second, *ours, **layer)
        build("  and again, with digests", name, base, second, *ours, **layer)
        build("Another path, ccache with base_dir", name, base, second, **for_moves(second))
        build("Another path, ccache without", name, base, second, **ccache)


if __name__ == "__main__":
    child(sys.argv[2]) if sys.argv[1:2] == ["child"] else main(*sys.argv[1:])
