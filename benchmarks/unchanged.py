"""Unchanged programs under `kernelcache run`, beside the libraries as they are shipped."""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time

from common import HAS_GPU, PROGRAMS, heading, measure, row

BARE = """
import time, cutlass, probe
from quack.softmax import Softmax
started = time.perf_counter()
Softmax.compile.__wrapped__(cutlass.BFloat16, cutlass.BFloat16, 1024)
probe.report({"seconds": time.perf_counter() - started})
"""
JAX = """
import time, cutlass, cutlass.cute as cute, cutlass.jax as cjax, jax, jax.numpy as jnp, probe
from quack.softmax import Softmax

@cute.jit
def launch(stream, x, out):
    Softmax(x.element_type, 1024)(x, out, stream)

def softmax(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return cjax.cutlass_call(launch, output_shape_dtype=shape, use_static_tensors=True)(x)

def lower(function):
    x = jax.ShapeDtypeStruct((64, 1024), jnp.bfloat16)
    jax.jit(function).trace(x).lower(lowering_platforms=("cuda",))

lower(lambda x: x + 1)  # JAX's own start
started = time.perf_counter()
lower(softmax)
probe.report({"seconds": time.perf_counter() - started})
"""
RUN = ("-m", "kernelcache", "run", "--", sys.executable)


def runs(program, repeat, **theirs):
    """What the program reports, without and with us: first cold, then warm each time."""
    with tempfile.TemporaryDirectory() as work:
        folders = {
            "KERNELCACHE_DIR": f"{work}/ours",
            "QUACK_CACHE_DIR": f"{work}/quack",
            "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": f"{work}/flash",
        }
        # Apart, so that a run in which we cached nothing cannot pass for a fast one.
        ours = {name: f"{path}-apart" for name, path in folders.items()}
        if isinstance(program, str):  # the DSL reads a kernel's source from its file
            with open(f"{work}/program.py", "w") as file:
                file.write(program)
            program = [file.name]
        return [
            (
                measure(*program, **folders, **theirs, QUACK_HOME=f"{work}/their-home"),
                measure(*RUN, *program, **ours, QUACK_HOME=f"{work}/our-home"),
            )
            for _ in range(1 + repeat)
        ]


def compare(name, results, target, seconds=lambda result: result["seconds"]):
    row(f"{name}, first run", *map(seconds, results[0]), "s", "0.91x")
    warm = (statistics.median(seconds(run[side]) for run in results[1:]) for side in (0, 1))
    row(f"{name}, second process", *warm, "ms", target)


def start_up():
    def fastest(*command):
        def once():
            started = time.perf_counter()
            subprocess.run(command, check=True)
            return time.perf_counter() - started

        return min(once() for _ in range(30))

    variable = subprocess.check_output([sys.executable, "-m", "kernelcache", "env"], text=True)
    nothing = (sys.executable, "-c", "")
    plain = fastest("env", *nothing)
    below, whole = (
        fastest("env", variable.strip(), *nothing),
        fastest(sys.executable, *RUN, "-c", ""),
    )
    print(f"A Python process with no DSL starts {(below - plain) * 1e3:.1f} ms later (target 30);")
    print(f"the command itself takes {(whole - below) * 1e3:.0f} ms, once.")


def operations(repeat, *flags):
    results = runs([PROGRAMS / "quack_unchanged.py", *flags], repeat)
    for name in results[0][0]:
        compare(f"quack {name}", results, "", lambda result, name=name: result[name]["seconds"])
    print("Largest error:", max(case["error"] for run in results for case in run[1].values()))


def attention(repeat):
    if importlib.util.find_spec("flash_attn"):
        program = [PROGRAMS / "attention.py"]
        compare("FlashAttention forward", runs(program, repeat), "100x")


PARTS = {
    "bare": lambda repeat: compare("Bare cute.compile of softmax", runs(BARE, repeat), "5x"),
    "attention": attention,
    "jax": lambda repeat: compare("cutlass_call of softmax", runs(JAX, repeat), "5x"),
    "operations": lambda repeat: HAS_GPU and operations(repeat, "tuned"),
    "start": lambda repeat: start_up(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    heading("shipped")
    for part in options.parts or PARTS:
        PARTS[part](options.repeat)
