"""The README's example."""

import re

from harness import TESTS, needs


@needs("cutlass", "tvm_ffi")
def test_the_quickstart_compiles_once_and_checks_its_number(project):
    run = project.run(TESTS.parent / "examples/quickstart.py", env={"CUTE_DSL_ARCH": None})
    found = re.findall(r"(\w+): ready in +\d+ ms, compiles: (\d), 14 x 3 = 42", run.stdout)
    assert (found, run.warnings) == ([("cold", "1"), ("warm", "0")], [])
