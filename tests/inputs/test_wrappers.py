"""`scan_as`: an adapter tells the scan what matters in its library's wrapper type."""

import pytest
from harness import needs, with_native_libraries

MAIN = """
import kernelcache, probe, sys
from kernelcache.adapter import scan_as
from kernel import outer

exec(sys.argv[1])

@kernelcache.jit_cache
def build(n):
    probe.compiled()
    return str(outer(n))

probe.report([build(1), build(2)])
"""
LIBRARY = """
import socket
class Wrapper:
    def __init__(self, function, scale):
        self.function, self.scale, self.calls, self.link = function, scale, 0, socket.socket()
    def __call__(self, n):
        self.calls += 1
        return self.function(n) * self.scale
class Fast(Wrapper): pass
"""
TAUGHT = "scan_as('library.Wrapper', 'function', 'scale')"


@pytest.fixture
def run(project):
    project.write("library/__init__.py", LIBRARY)
    project.write("helper.py", "import library\ninner = library.Fast(lambda n: n + 1, 1)")
    project.write("kernel.py", "from helper import *\nouter = library.Wrapper(inner, 10)")
    project.write("main.py", MAIN)
    return lambda script=TAUGHT: project.run("main.py", script)


def test_only_the_listed_attributes_and_the_library_count(project, run):
    assert "socket" in run("").warnings[0]
    assert (run().compiles, run(f"{TAUGHT}; outer(0)").compiles) == (2, 0)
    assert run(f"{TAUGHT}; outer.function.scale = 2").result == ["40", "60"]
    project.edit("helper.py", "n + 1", "n + 2")
    assert run().result == ["30", "40"]
    project.edit("library/__init__.py", "* self", "+ self")
    assert run().result == ["14", "15"]


def test_an_attribute_that_the_library_has_renamed_is_refused(run):
    assert "a Wrapper with no fn" in run("scan_as('library.Wrapper', 'fn')").warnings[0]


@pytest.mark.slow
@needs("numba")
def test_one_numba_function_that_calls_another(project):
    with_native_libraries(project)
    project.write("helper.py", "import numba\n@numba.njit\ndef inner(n): return n + 1")
    kernel = "from helper import *\n@numba.njit\ndef outer(n): return inner(n) * 10"
    project.write("kernel.py", kernel)
    project.write("main.py", MAIN)
    taught = "scan_as('numba.core.dispatcher.Dispatcher', 'py_func', 'targetoptions', 'locals')"
    cold, warm = (project.run("main.py", taught) for _ in range(2))
    assert (cold.warnings, warm.result, warm.compiles) == ([], ["20", "30"], 0)
    project.edit("helper.py", "n + 1", "n + 2")
    assert project.run("main.py", taught).result == ["30", "40"]
