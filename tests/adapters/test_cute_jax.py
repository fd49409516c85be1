"""`cutlass.jax` under `kernelcache run`."""

import pytest
from harness import HAS_GPU, TESTS, needs

pytestmark = [pytest.mark.dsl, needs("cutlass", "tvm_ffi")]
PROGRAMS = TESTS / "programs"


@needs("jax")
@pytest.mark.slow
def test_cutlass_call_is_persistent_and_byte_for_byte_the_same(project):
    program = PROGRAMS / "jax_calls.py"
    project.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    fresh = project.run(program).result["modules"]
    assert len({digest for digest, _ in fresh.values()}) == 6  # a pytree changes no code
    cold, warm = project.run_cached(program), project.run_cached(program)
    assert (cold.result["modules"], warm.result["modules"]) == (fresh, fresh)
    assert (warm.compiles, warm.result["held"], cold.warnings + warm.warnings) == (0, [7, 0], [])
    assert "Compilation failure" in warm.stderr
    # Traced again, for the constant is the same but the file is not.
    edited = project.write("jax_calls.py", program.read_text() + "\nUNUSED = 1\n")
    again = project.run_cached(edited, "plain")
    assert (again.result["modules"]["plain"], again.compiles) == (fresh["plain"], 0)
    changed = project.run_cached(edited, "plain", env={"OFFSET": 1})
    assert changed.compiles == 1
    reasons = [e["reason"] for e in project.events() if e["compiled"] and e["dsl"] != "xla"]
    assert reasons[-1] == "constant jax_calls.OFFSET was 0, now 1"
    if HAS_GPU:
        assert [value for _, value in fresh.values()] == [2, 3, 2, 2, 2, 2, 2]
        assert changed.result["modules"]["plain"][1] == 3
