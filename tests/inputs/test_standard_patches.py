"""A patch of any standard module is an input of every compiler, unless a list says why not."""

import pytest

FOUND = """
import probe
from kernelcache._adapters import standard

before = [*standard.patches()]
{patch}
probe.report([before, [*standard.patches()]])
"""
ALL = """
import contextlib, importlib, sys, warnings
warnings.simplefilter("ignore")
for name in sorted(sys.stdlib_module_names - {"antigravity", "this", "idlelib", "turtledemo"}):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
"""
HARMLESS = """
import builtins, logging, time
builtins.print = builtins.display = logging.Logger.info = time.sleep = lambda *_: None
"""
PATCHES = {
    "ast.parse": "import ast; ast.parse = lambda *a: None",
    "builtins.oct": "import builtins; builtins.oct = hex",
    "cmath.sin": "import cmath, math; cmath.sin = math.sin",
    "fractions.Fraction.__add__": "from fractions import Fraction as F; F.__add__ = lambda *a: 0",
    "heapq.nlargest": "import heapq; heapq.nlargest = heapq.nsmallest",
    "inspect.getsource": "import inspect, functools\n"
    "inspect.getsource = functools.partial(lambda text, _: text, '')",
    "re._compile": "import re; re._compile = (lambda f: lambda *a: f(*a))(re._compile)",
    "shlex.join": "import shlex; shlex.join.__code__ = (lambda words: '').__code__",
    "string.Template.flags": "import string; string.Template.flags = property(lambda _: 0)",
    "textwrap.dedent": "import textwrap, unittest.mock as m; textwrap.dedent = m.Mock()",
}


@pytest.mark.parametrize("code", [ALL, HARMLESS], ids=["every module", "harmless patches"])
def test_nothing_is_found_where_no_kernel_could_change(project, code):
    project.write("main.py", FOUND.format(patch=code))
    assert project.run().result == [[], []]


def test_patches_are_found_in_modules_that_no_list_names(project):
    project.write("main.py", FOUND.format(patch="\n".join(PATCHES.values())))
    assert project.run().result == [[], [*PATCHES]]
