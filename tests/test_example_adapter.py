"""The example of docs/adapters.md, added to a copy of kernelcache as that page says."""

import shutil
from pathlib import Path

import pytest
from harness import TESTS

import kernelcache

MAIN = """
    import ctypes, probe, tinycc
    with open("scale.so", "wb") as file:
        file.write(tinycc.build("scale", open("scale.c").read()))
    probe.report(ctypes.CDLL("./scale.so").scale(7))
"""
# Counts what is more than a run of the preprocessor.
CC = '#!/bin/sh\ncase "$*" in *-shared*) echo @compile >&2;; esac\nexec gcc "$@"\n'


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_the_example_compiles_once_and_again_after_a_change(project):
    shutil.copytree(Path(kernelcache.__file__).parent, project.root / "kernelcache")
    shutil.copy(TESTS / "../examples/adapter.py", project.root / "kernelcache/_adapters/tinycc.py")
    table = "HOOKED_AFTER = {"
    project.edit("kernelcache/_runtime/libraries.py", table, table + '"tinycc": ("tinycc",),')

    shutil.copy(TESTS / "../examples/tinycc.py", project.root)
    project.write("main.py", MAIN)
    project.write("scale.c", '#include "factor.h"\nint scale(int x) { return x * FACTOR; }')
    project.write("factor.h", "#define FACTOR 2")
    project.write("bin/cc", CC).chmod(0o755)
    project.env["PYTHONPATH"] = f"{project.root}:{TESTS}"
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"

    def run(**env):
        done = project.run_cached(env=env)
        assert done.warnings == []
        return done.result, done.compiles, project.reason()

    assert run() == (14, 1, "first compile")
    project.edit("scale.c", "int scale", "// A comment.\nint scale")
    assert run() == (14, 0, "")
    project.edit("factor.h", "2", "3")
    assert run() == (21, 1, "source changed")
    project.edit("bin/cc", "exec gcc", "exec gcc -fwrapv")
    assert run() == (21, 1, "compiler cc changed")
    assert run(KERNELCACHE_ADAPTERS="-tinycc")[:2] == (21, 1)
