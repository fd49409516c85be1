"""FlashAttention 4 under `kernelcache run`."""

import pytest
from cute_programs import traced
from harness import HAS_GPU, TESTS, needs

pytestmark = [pytest.mark.dsl, needs("cutlass", "tvm_ffi")]
PROGRAMS = TESTS / "programs"


@needs("flash_attn", "quack")
@pytest.mark.slow
def test_flash_attention_sees_the_globals_of_a_users_mods(project):
    program = PROGRAMS / "attention.py"
    project.env |= {
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(project.base / "theirs"),
        "RANK": "0",
        "WORLD_SIZE": "2",  # where the most is refused
    }
    if not HAS_GPU:
        project.env |= {"FLASH_ATTENTION_ARCH": "sm_90", "FLASH_ATTENTION_NUM_SMS": "132"}
    runs = [project.run_cached(program, "backward") for _ in range(2)]
    assert (runs[0].compiles, runs[1].compiles, traced(project, 4)) == (4, 0, [False] * 4)
    runs += [project.run_cached(program, env={"GAIN": n, "WINDOW": 64 * n}) for n in (2, 3)]
    assert (runs[2].compiles, runs[3].compiles) == (1, 1)
    assert (
        project.reason()
        == "constant attention.GAIN was 2, now 3; constant attention.WINDOW was 128, now 192"
    )
    assert len(project.entries("shortcut")) == 6
    assert [run.warnings for run in runs] == [[]] * 4
    assert all(error < 2e-2 for run in runs for error in run.result["errors"])
