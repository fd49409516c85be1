"""A compiler is copied after its import, unless other code may have patched it by then."""

import pytest

MAIN = """
import importlib.util, sys, probe
from kernelcache._host import copies, functions, imports
from kernelcache._host.tables import Tables

imports.copy_modules(["compiler"])
import compiler.later

compiler.later.TABLE["k"].append(1)
names = sorted(one.__qualname__ for one in functions.Functions.of("compiler").functions)
tables = [name for name, _ in Tables.of("compiler").changed().values()]
probe.report([names, tables, len(copies.changed(copies.of("compiler").namespaces[-1:]))])
"""
LAZY = """
import importlib.util, sys
spec = importlib.util.find_spec("other")
spec.loader = importlib.util.LazyLoader(spec.loader)
sys.modules["other"] = other = importlib.util.module_from_spec(spec)
spec.loader.exec_module(other)
"""


@pytest.mark.parametrize(
    ("imported", "other", "is_copied"),
    [
        ("import other", "import os", True),
        ("import other", "from compiler.passes import lower", False),
        (LAZY + "del other", "raise SystemExit('it ran')", True),
    ],
    ids=["a dependency", "a plug-in", "a lazy module"],
)
def test_what_a_compilers_import_imports(project, imported, other, is_copied):
    project.write("compiler/__init__.py", f"from compiler import passes\n{imported}")
    project.write("compiler/passes.py", "def lower(): pass\nRULES = {1: [lambda: 0]}")
    project.write("compiler/later.py", "SIZE, TABLE = 1, {'k': [0]}")
    project.write("other.py", other)
    project.write("main.py", MAIN)
    assert project.run().result == [["<lambda>", "lower"] * is_copied, ["TABLE"], 0]
