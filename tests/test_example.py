"""The programs in examples/."""

import re
import sys

import pytest
from harness import HAS_GPU, TESTS, needs

EXAMPLES = TESTS.parent / "examples"
AS_MAIN = "import probe, runpy; runpy.run_path('warmup.py', run_name='__main__')"
REAL_ATTENTION = """
import probe, torch, warmup
q, k, v = torch.randn(3, 1, 256, 2, 64, dtype=torch.bfloat16, device="cuda")
heads_first = (x.transpose(1, 2) for x in (q, k, v))
expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
probe.report((warmup.attend(q, k, v) - expected.transpose(1, 2)).abs().max().item())
"""


@needs("cutlass", "tvm_ffi")
def test_the_quickstart_compiles_once_and_checks_its_number(project):
    run = project.run(EXAMPLES / "quickstart.py", env={"CUTE_DSL_ARCH": None})
    found = re.findall(r"(\w+): ready in +\d+ ms, compiles: (\d), 14 x 3 = 42", run.stdout)
    assert (found, run.warnings) == ([("cold", "1"), ("warm", "0")], [])


@needs("flash_attn")
@pytest.mark.slow
def test_the_warm_up_compiles_with_no_gpu_what_a_job_then_finds(project):
    command = ("run", "--compile-only", "--target", "sm_90a", "--", sys.executable)
    hidden = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": None, "QUACK_ARCH": None}
    run = project.cli(*command, "-c", AS_MAIN, cwd=EXAMPLES, env=hidden)
    assert (run.compiles, run.warnings, len(project.entries("shortcut"))) == (1, [], 1)
    if HAS_GPU:
        forbid = {"KERNELCACHE_ON_COMPILE": "error"}
        assert project.run_cached("-c", REAL_ATTENTION, cwd=EXAMPLES, env=forbid).result < 0.05


@pytest.mark.gpu
@needs("quack", "triton")
def test_the_transformer_learns_the_same_from_our_folder_alone(project):
    def losses(host, **env):
        env |= {f"{name}_CACHE_DIR": project.base / host for name in ("TRITON", "TORCHINDUCTOR")}
        run = project.run_cached(EXAMPLES / "transformer/train.py", env=env)
        return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]

    cold = losses("first")
    assert cold[0] > cold[1] > cold[2]
    assert losses("second", KERNELCACHE_ON_COMPILE="error") == pytest.approx(cold, abs=1e-3)
