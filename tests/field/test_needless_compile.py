"""No adapter compiles what the cache already has."""

import shutil
import sys
from pathlib import Path

from field_harness import (  # noqa: F401
    GRAPHS,
    NATIVE,
    ON_NUMBA,
    all_but,
    cold,
    for_all,
    only,
    pytest_generate_tests,
    warm,
)


def test_a_later_run_compiles_nothing(warm):
    warm.check(warm.job("ask(1, 1)"), [222, 222], 0)
    assert {event["outcome"] for event in warm.events()} - {"traced"} == {"disk_hit"}


CHECK = """
import sys
from kernelcache.__main__ import main

compilers = "cutlass triton torch jax jaxlib tilelang tvm_ffi helion cupy warp flashinfer"
sys.addaudithook(lambda event, args: event == "import" and args[0] in compilers.split() and 1 / 0)
main()
"""


def test_check_finds_that_every_entry_fits_and_imports_no_compiler(warm):
    command = warm.python, "-c", CHECK, "check", warm.cache, "--json"
    is_ours = warm.python == sys.executable  # another Python finds kernelcache through `run`
    found = (warm.run(*command[1:]) if is_ours else warm.cli("run", "--", *command)).json()
    assert found["fitting"] == found["entries"] > 0
    unchecked = [what for what in found["unchecked"] if what.startswith(("the files", "which"))]
    assert len(unchecked) == 2 * (warm.adapter == "numba_cuda")  # it picks NVVM and libdevice


# vLLM itself refuses a model once any file that it traced has changed.
@all_but("vllm")
def test_comments_and_moved_lines(warm):
    warm.edit("kernel.py", "def make(captured):", "def make(captured):  # a comment")
    warm.edit("mathlib.py", "def scaled", "\n" * 10 + "# Another.\ndef scaled")
    warm.check(warm.job(), [222], 0)
    warm.edit("kernel.py", "import cfg\n", "import cfg\n" + "\n" * 10)
    if warm.adapter == "triton":  # its code holds line numbers
        warm.check(warm.job(), [222], 1)
        assert "line of kernel.make" in warm.reasons()
    else:
        warm.check(warm.job(), [222], 0)


@all_but("bytes", "vllm")
def test_an_edit_to_another_kernel_in_the_same_file(warm):
    with open(warm.root / "kernel.py", "a") as file:
        file.write("def another_kernel(x):\n    x[0] = 7\n")
    warm.check(warm.job(), [222], 0)


@for_all
def test_the_checkout_the_cache_and_the_home_move(warm):
    warm.root = Path(shutil.move(warm.root, warm.base / "another checkout"))
    cache = shutil.move(warm.cache, warm.base / "another cache")
    warm.check(warm.job(KERNELCACHE_DIR=cache, HOME=warm.base, USER="other"), [222], 0)


def test_equal_arguments_however_they_are_spelled(warm):
    # Strings that want one slot of a set, so that its order is that of their insertion.
    pair = "[text for text in map(str, range(999)) if hash(text) % 8 == 0][:2]"
    kind = "len" if warm.adapter == "helion" else "frozenset"  # Helion refuses sets
    first = f"word = 'ab'; ask((word, word), {kind}({pair}))"
    second = f"ask(('ab', ''.join('ab')), {kind}({pair}[::-1])); run(build()), run(build(k=1))"
    result, entries = warm.job(first).result, warm.entries()
    warm.check(warm.job(second), result, 0)
    assert warm.entries() == entries


def test_a_live_argument_is_named_once_or_stays_out_of_the_key(warm):
    # Helion refuses other objects.
    value = "lambda: 0" if warm.adapter == "helion" else "(number for number in ())"
    live = f"live = {value}; ask(live, live)"
    warm.job(live)
    run = warm.job(live)
    assert run.result == [222, 222]
    if warm.adapter in ("bytes", "jit_cache", "triton"):
        (warning,) = run.warnings
        assert " k" in warning and "generator" in warning
    else:
        warm.check(run, [222, 222], 0)


FORBIDDEN = """
ask(1)
try:
    ask(2)
except kernelcache.CompileForbidden as error:
    probe.report(error.reason)
"""


def test_a_shape_that_warm_up_missed_raises_or_warns_and_is_named(warm):
    argument = {"tilelang": "x was int32[1], now int32[2]", "cute_jax": "kwargs[k] was 1, now 2"}
    reason = "argument " + argument.get(warm.adapter, "k was 1, now 2")
    if warm.adapter in NATIVE:  # these compile text, and know no arguments
        texts = {"warp": "source changed", "cutile": "traced code changed"}
        reason = texts.get(warm.adapter, "flag -DN was 222, now 444")
        reason = (
            reason.replace("-DN was 222, now 444", "--define-macro was N=222, now N=444")
            if warm.adapter == "cuda_core"
            else reason
        )
    reason = "input 0 was [2, 2], now [4, 2]" if warm.adapter in GRAPHS else reason
    reason = {"aoti": "argument 0 was torch.float32 [2, 2]", "vllm": "model.n was 2, now 4"}.get(
        warm.adapter, reason
    )
    if warm.adapter in ON_NUMBA:  # the kernel has the number in its closure
        reason = "constant kernel.make.<locals>.build.<locals>.fill.n was 2, now 4"
    refused = warm.job(FORBIDDEN, KERNELCACHE_ON_COMPILE="error")
    assert (refused.results[0], refused.compiles) == ([222], 0)
    assert refused.results[1].startswith(reason)
    warned = warm.job("ask(1, 2)", KERNELCACHE_ON_COMPILE="warn")
    warm.check(warned, [222, 444], 1, warnings=warm.once)
    assert reason in warned.warnings[0]


@only("helion")
def test_ranks_each_search_unless_the_kernel_is_named(warm):
    ranks = [warm.fork(RANK=rank, WORLD_SIZE=2) for rank in (0, 1)]
    assert [rank.finish().compiles for rank in ranks] == [1, 1]
    named = {"WORLD_SIZE": 8, "KERNELCACHE_SHARE_TUNING": "fill"}
    ranks = [warm.fork("ask(2)", RANK=rank, **named) for rank in range(8)]
    assert sum(rank.finish().compiles for rank in ranks) == warm.once
