"""The ways in which a value can reach a kernel while its arguments stay the same.

Each case's `value()` gives 2. After the change it gives 3, and so must the cache.
"""

import opcode
import os
import shutil
import sys
import tempfile
import textwrap

import pytest
from harness import needs

MAIN = """
import kernelcache, probe
from kernel import value

@kernelcache.jit_cache
def build(n):
    probe.compiled()
    return str(value()).encode()

probe.report([build(1), build(2)])
"""
# Before 3.12 the scan knows every opcode, so an import in an unknown form stands in.
NEW_OPCODE = opcode.opmap.get("RESERVED", opcode.opmap["IMPORT_NAME"])
KNOB = "import os\nKNOB = int(os.environb[bytes.fromhex('4b4e4f42')])\n"

# No file changes in these. KNOB comes from a variable that no reached string names, so only
# the value that it ends up in can tell.
BY_VALUE = {
    "global": "def value(): return KNOB",
    "module attribute": "import knob\ndef value(): return knob.KNOB",
    "getattr on a module": "import knob\ndef value(): return getattr(knob, 'knob'.upper())",
    "module passed on": "import knob\ndef get(m): return m.KNOB\ndef value(): return get(knob)",
    "globals()": "def value(): return globals()['knob'.upper()]",
    "eval": "def value(): return eval('knob'.upper())",
    "local import": "def value():\n  from knob import KNOB as k\n  return k",
    "local import of a module": "def value():\n  import knob as k\n  return k.KNOB",
    "local import, then closure": "def value():\n  import knob\n  return (lambda: knob.KNOB)()",
    "default": "def value(k=KNOB): return k",
    "keyword default": "def value(*, k=KNOB): return k",
    "closure": "def make(k): return lambda: k\nvalue = make(KNOB)",
    "function attribute": "def value(): return value.k\nvalue.k = KNOB",
    "class attribute": "class C: k = KNOB\ndef value(): return C().k",
    "inherited": "class B: k = KNOB\nclass C(B): pass\ndef value(): return C.k",
    "metaclass": "class M(type): k = KNOB\nclass C(metaclass=M): pass\ndef value(): return C.k",
    "class body": "def value():\n  class C: k = KNOB\n  return C.k",
    "comprehension": "def value(): return [KNOB for _ in 'x'][0]",
    "instance": "class C: pass\nc = C(); c.k = KNOB\ndef value(): return c.k",
    "slots": "class C: __slots__ = ('k',)\nc = C(); c.k = KNOB\ndef value(): return c.k",
    "property": "class C: k = property(lambda s: KNOB)\nc = C()\ndef value(): return c.k",
    "bound method": "class C:\n  def get(s): return s.k\nc = C(); c.k = KNOB; value = c.get",
    "bound builtin": "get = {'k': KNOB}.get\ndef value(): return get('k')",
    "partial": "import functools\nvalue = functools.partial(max, KNOB, 0)",
    "containers": "T = {'a': [({KNOB},)]}\ndef value(): return min(T['a'][0][0])",
    "dict order": "T = dict.fromkeys([KNOB, 5 - KNOB])\ndef value(): return next(iter(T))",
    "sentinel": "A, B = object(), object()\nM = A if KNOB == 2 else B\n"
    "def value(): return 2 if M is A else 3",
    "choice of function": "def a(): return 2\ndef b(): return 3\nf = [a, b][KNOB - 2]\n"
    "def value(): return f()",
    "choice of module": "import math, cmath\nm = [math, cmath][KNOB - 2]\n"
    "def value(): return 2 + isinstance(m.sqrt(1), complex)",
    "enum": "import enum\nE = enum.Enum('E', {'K': KNOB})\ndef value(): return E.K.value",
    "namedtuple": "import collections\nP = collections.namedtuple('P', 'k', defaults=[KNOB])\n"
    "def value(): return P().k",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C: k: int = KNOB\n"
    "def value(): return C().k",
    "namespace": "import argparse\nA = argparse.Namespace(k=KNOB)\ndef value(): return A.k",
    "lru_cache, filled before": "import functools\nS = [KNOB]\n@functools.lru_cache\n"
    "def value(): return S[0]\nvalue(); S[0] = 0",
    "cache, filled before": "import functools\nS = [KNOB]\n@functools.cache\n"
    "def value(): return S[0]\nvalue(); S[0] = 0",
    "lru_cache, empty": "import functools\n@functools.cache\ndef value(): return KNOB",
    "singledispatch": "import functools\nf = functools.singledispatch(lambda x: 0)\n"
    "f.register(int, lambda x: KNOB)\ndef value(): return f(1)",
    "contextmanager": "import contextlib\n@contextlib.contextmanager\ndef c(): yield KNOB\n"
    "def value():\n  with c() as k: return k",
    "ContextVar": "import contextvars\nV = contextvars.ContextVar('v'); V.set(KNOB)\n"
    "def value(): return V.get()",
    "thread-local": "import threading\nL = threading.local(); L.k = KNOB\ndef value(): return L.k",
    "builtins": "import builtins\nbuiltins.K = KNOB\ndef value(): return K",
    "set on a standard module": "import math\nmath.k = KNOB\ndef value(): return math.k",
    "patched standard function": "import math\nmath.floor = lambda x: KNOB\n"
    "def value(): return math.floor(0)",
    "patch behind a library's local import": "import collections, heapq\n"
    "heapq.nlargest = lambda *a, **k: KNOB\n"
    "def value(): return collections.Counter('ab').most_common(1)",
    "sign of a NaN": "import math\nX = math.copysign(math.nan, 2.5 - KNOB)\n"
    "def value(): return 2 + (math.copysign(1, X) < 0)",
    "cause of an exception": "E = OSError(); E.__cause__ = KeyError(KNOB)\n"
    "def value(): return E.__cause__.args[0]",
    "registered with a module in a closure": "class T: pass\ndef make():\n  import numbers\n"
    "  if KNOB == 3: numbers.Integral.register(T)\n"
    "  return lambda: 2 + issubclass(T, numbers.Integral)\nvalue = make()",
    "default of a standard function": "import textwrap\ntextwrap.wrap.__defaults__ = (KNOB,)\n"
    "def value(): return len(textwrap.wrap('abcd')[0])",
    "library's setting behind a memo": "import functools, reprlib\nreprlib.aRepr.maxlist = KNOB\n"
    "S = [lambda: reprlib.repr([0] * 9)]; f = functools.cache(lambda: S[0]); f(); S[0] = 0\n"
    "def value(): return f()().count('0')",
    "tuple among those defaults": "import textwrap\ntextwrap.indent.__defaults__ = ((KNOB,),)\n"
    "def value(): return textwrap.indent.__defaults__[0][0]",
    "default behind NumPy's dispatcher": "import numpy\nf = numpy.linspace.__wrapped__\n"
    "f.__defaults__ = (KNOB, *f.__defaults__[1:])\ndef value(): return len(numpy.linspace(0, 1))",
    "default of a function in a library's table": "import jinja2\n"
    "jinja2.filters.do_center.__defaults__ = (KNOB,)\n"
    "def value(): return len(jinja2.Template('{{ 1|center }}').render())",
    "code of a function in a library's table": "import jinja2\n"
    "jinja2.filters.do_upper.__code__ = eval(f'lambda s: {KNOB}').__code__\n"
    "def value(): return int(jinja2.Template('{{ 1|upper }}').render())",
    "code of a standard function": "import textwrap\n"
    "textwrap.shorten.__code__ = eval(f'lambda s: {KNOB}').__code__\n"
    "def value(): return textwrap.shorten('')",
    "code of the same name": "import textwrap\nexec(f'def shorten(s): return {KNOB}', N := {})\n"
    "textwrap.shorten.__code__ = N.pop('shorten').__code__\n"
    "def value(): return textwrap.shorten('')",
    "command line": "import sys\nsys.argv.append(KNOB)\ndef value(): return sys.argv[-1]",
    "log level": "import logging\nlog = logging.getLogger('k'); log.setLevel(70 - 20 * KNOB)\n"
    "def value(): return 2 + log.isEnabledFor(10)",
    "annotation": "def f(x: KNOB): pass\ndef value(): return f.__annotations__['x']",
    "data added to a standard class": "import ast\nast.NodeVisitor.k = KNOB\n"
    "class V(ast.NodeVisitor): pass\ndef value(): return V().k",
    "data added to a class whose own data is no input": "import threading\n"
    "threading.Thread.k = KNOB\nclass T(threading.Thread): pass\ndef value(): return T().k",
    "string inside an annotation": "import typing\nT = type(f'T{KNOB}', (), {})\n"
    "def f(x: typing.Optional['T']): pass\n"
    "def value(): return typing.get_type_hints(f)['x'].__args__[0].__name__[1]",
    "string inside an alias in a string": "import typing\nT = type(f'T{KNOB}', (), {})\n"
    "Row = typing.List['T']\nclass C: x: 'Row'\n"
    "def value(): return str(typing.get_type_hints(C)['x'])[-2]",
    "annotation in a signature's text": "import inspect\ndef f(x: KNOB): pass\n"
    "def value(): return str(inspect.signature(f))[4]",
    "matched as a mapping": "import collections.abc\nclass C: pass\n"
    "if KNOB == 3: collections.abc.Mapping.register(C)\n"
    "def value():\n  match C():\n    case {}: return 3\n  return 2",
    "docstring": "class C: __doc__ = str(KNOB)\ndef value(): return C.__doc__",
    "subclasses": "class B: pass\nclass C(B): k = KNOB\n"
    "def value(): return B.__subclasses__()[0].k",
    "code object": "C = compile(str(KNOB), '', 'eval')\ndef value(): return eval(C, {})",
    "native value": "import decimal\nD = decimal.Decimal(KNOB)\ndef value(): return int(D)",
    "pattern": "import re\nR = re.compile('a' * KNOB)\ndef value(): return len(R.pattern)",
    "array": "import numpy\nA = numpy.full(4, KNOB)\ndef value(): return A[3]",
    "exec": "ns = {'K': KNOB}\nexec('def value(): return K', ns)\nvalue = ns['value']",
    "module __getattr__": "import types\nm = types.ModuleType('m')\n"
    "m.__getattr__ = lambda name: KNOB\ndef value(): return m.k",
    "counter that is read": "n = KNOB\ndef bump():\n  global n\n  n += 1\n"
    "def value(): return (bump and n)",
    "inner cached function": "import kernelcache\n@kernelcache.jit_cache\n"
    "def inner(): return bytes(KNOB)\ndef value(): return len(inner())",
    "variable": "import os\ndef value(): return os.environ['KNOB']",
    "variable named by a global": "from os import getenv\nN = 'KNOB'\n"
    "def value(): return getenv(N)",
    "computed variable": "import os\ndef value(): return os.environ['knob'.upper()]",
    "computed variable in a thread": "import os\n"
    "from concurrent.futures import ThreadPoolExecutor as T\n"
    "def value(): return T().submit(lambda: os.environ['knob'.upper()]).result()",
    "computed variable in generated code": "import os\n"
    "value = eval('lambda: os.environ[\"knob\".upper()]', {'os': os})",
    "swapped methods": "class C:\n  def a(s): return 2\n  def b(s): return 3\n"
    "if KNOB == 3: C.a, C.b = C.b, C.a\ndef value(): return C().a()",
    "instance named like its class": "class C: k = 0\nKind, C = C, C(); C.k = KNOB\n"
    "def value(): return Kind and C.k",
    "descriptor": "class D:\n  def __get__(s, o, t): return o and s.k\n"
    "  def __set__(s, o, v): pass\n"
    "d = D(); d.k = KNOB\nclass C: k = d\nc = C(); vars(c)['k'] = 0\ndef value(): return c.k",
    "attribute of a partial": "import functools\nf = functools.partial(int); f.k = KNOB\n"
    "def value(): return f.k",
    "attribute of a memo": "import functools\nf = functools.cache(lambda: 0); f.k = KNOB\n"
    "def value(): return f.k",
    "attribute of a cached function": "import kernelcache\nf = kernelcache.jit_cache(lambda: b'')\n"
    "f.k = KNOB\ndef value(): return f.k",
    "attribute of a native subclass": "import array\nclass C(array.array): __reduce_ex__ = "
    "lambda s, p: (C, ())\nc = C('i'); c.k = KNOB\ndef value(): return vars(c)['k']",
    "aliased list": "A = []; B = A if KNOB == 2 else []\ndef value(): return 3 - (A is B)",
    "attribute order": "import types\no = types.SimpleNamespace(**{f'k{k}': k for k in "
    "(KNOB, 5 - KNOB)})\ndef value(): return [*vars(o).values()][0]",
    "set order": "S = set([8 * KNOB, 40 - 8 * KNOB])\ndef value(): return [*S][0] // 8",
    "order of a dict's subclass": "import collections\nclass C(collections.OrderedDict): pass\n"
    "T = C.fromkeys([2, 3]); T.move_to_end(KNOB)\ndef value(): return [*T][1]",
    "deque's limit": "import collections\nT = collections.deque((), KNOB)\n"
    "def value(): return T.maxlen",
    "array's layout": "import numpy\nA = numpy.zeros((2, 2), order='CF'[KNOB - 2])\n"
    "def value(): return 2 + A.flags.f_contiguous",
    "class name": "class C: pass\nC.__name__ = str(KNOB)\ndef value(): return C.__name__",
    "type variable": "import typing\nT = typing.TypeVar('T', bound=[int, str][KNOB - 2])\n"
    "def value(): return 2 + (getattr(T, '__bound__') is str)",
    "virtual subclass": "import abc\nclass B(abc.ABC): pass\nif KNOB == 3: B.register(int)\n"
    "def value(): return 2 + isinstance(1, B)",
    "registered reducer": "import copy, copyreg\nclass C: pass\n"
    "copyreg.pickle(C, lambda c: (int, (KNOB,)))\ndef value(): return copy.copy(C())",
    "__globals__": "def value(): return value.__globals__['knob'.upper()]",
    "stated signature": "import inspect\ndef value(): return inspect.signature(value)."
    "return_annotation\nvalue.__signature__ = inspect.Signature(return_annotation=KNOB)",
    "own builtins": "value = eval('lambda: K', {'__builtins__': {'K': KNOB}})",
    "local import, then eval": "del KNOB\ndef value():\n  import knob\n  return eval('knob.KNOB')",
    "getattr on sys": "import sys\nsys.k = KNOB\ndef value(): return getattr(sys, 'k', 0)",
    "local import of sys": "__import__('sys').k = KNOB\ndef value():\n  import sys\n  return sys.k",
    "standard function under another name": "import math\nmath.f = [min, max][KNOB - 2]\n"
    "def value(): return math.f(2, 3)",
    "event": "import threading\nE = threading.Event()\nif KNOB == 3: E.set()\n"
    "def value(): return 2 + E.is_set()",
    "quiet log level": "import logging\nlog = logging.Logger('k', 60 - 10 * KNOB)\n"
    "def value(): return 2 + log.isEnabledFor(30)",
}
# Nothing may be stored for these, and the reason says why.
UNCACHEABLE = {
    "whole environment": (
        "import os\ndef value(): return [v for k, v in os.environ.items() if k[:3] == 'KNO'][0]",
        "whole environment",
    ),
    "computed import": (
        "import importlib\ndef value(): return importlib.import_module('knob').KNOB",
        "computed name",
    ),
    "sys.modules": ("import sys\ndef value(): return sys.modules['knob'].KNOB", "any module"),
    "local sys.modules": (
        "def value():\n  import sys\n  return sys.modules['knob'].KNOB",
        "any module",
    ),
    "frame": ("import sys\ndef value(): return sys._getframe().f_globals['KNOB']", "frames"),
    "resolve_name": (
        "import pkgutil\ndef value(): return pkgutil.resolve_name('knob:KNOB')",
        "computed name",
    ),
    "import in a string": (
        "def value(): return eval('__import__(\"knob\").KNOB', {})",
        "evaluates a string that imports",
    ),
    "class in a pickle": (
        "import pickle\nclass C: k = KNOB\nB = pickle.dumps(C())\n"
        "def value(): return pickle.loads(B).k",
        "unpickles kernel.C",
    ),
    "ufunc": (
        "import numpy\nvalue = (lambda f: lambda: f(0))(numpy.frompyfunc(lambda x: KNOB, 1, 1))",
        "a ufunc",
    ),
    "hidden state": (
        "class C: pass\nc = C(); c.all = [(KNOB for _ in 'xy')]\n"
        "def value(): return next(c.all[0])",
        "kernel.c.all, a builtins.generator",
    ),
}


def knob_project(project, source):
    project.write("knob.py", KNOB)
    project.write("kernel.py", f"from knob import KNOB\n{source}\n")
    project.write("main.py", MAIN)
    project.env["KNOB"] = "2"


@pytest.mark.parametrize("case", BY_VALUE)
def test_a_changed_value_is_seen_and_an_unchanged_one_hits(case, project):
    knob_project(project, BY_VALUE[case])
    assert project.run(env={"PYTHONHASHSEED": 1}).result == ["2", "2"]
    again = project.run(env={"PYTHONHASHSEED": 2})
    assert (again.result, again.compiles, again.warnings) == (["2", "2"], 0, [])
    assert project.run(env={"KNOB": 3}).result == ["3", "3"]


@pytest.mark.parametrize("case", UNCACHEABLE)
def test_what_cannot_be_followed_is_not_stored(case, project):
    source, reason = UNCACHEABLE[case]
    knob_project(project, source)
    first = project.run()
    assert (first.result, len(first.warnings), project.entries("result")) == (["2", "2"], 1, [])
    assert reason in project.reason()
    assert project.run(env={"KNOB": 3}).result == ["3", "3"]


LAZY = "def value():\n  from lazy import get\n  return get()"
# The first file's 2 becomes 3.
BY_EDIT = {
    "helper in another package": {
        "mathlib/scale.py": "def scale(): return 2",
        "mathlib/__init__.py": "from .scale import scale",
        "kernel.py": "import mathlib\ndef value(): return mathlib.scale()",
    },
    "decorator": {
        "wraps.py": "import functools\ndef double(f):\n"
        "  return functools.wraps(f)(lambda: f() * 2)",
        "kernel.py": "from wraps import double\n@double\ndef value(): return 1",
    },
    "module named like a standard one": {
        "colorsys.py": "def get(): return 2",
        "kernel.py": "import colorsys\ndef value(): return colorsys.get()",
    },
    "not yet imported": {"lazy.py": "def get(): return 2", "kernel.py": LAZY},
    "imported by one not yet imported": {
        "pkg/deep.py": "N = 2",
        "pkg/__init__.py": "",
        "pkg/near.py": "from . import deep",
        "lazy.py": "import pkg.near\ndef get(): return pkg.near.deep.N",
        "kernel.py": LAZY,
    },
    "in a namespace package not yet imported": {
        "space/inner/deep.py": "N = 2",
        "lazy.py": "from space.inner.deep import N\ndef get(): return N",
        "kernel.py": LAZY,
    },
    "already imported, and used by one that is not": {
        "config.txt": "2",
        "config.py": "N = int(open('config.txt').read())",
        "lazy.py": "import config\ndef get(): return config.N",
        "kernel.py": f"import config\n{LAZY}",
    },
    "beside a submodule that one not yet imported names": {
        "config.txt": "2",
        "pkg/__init__.py": "N = int(open('config.txt').read())",
        "pkg/sub.py": "",
        "lazy.py": "import pkg.sub\ndef get(): return pkg.N",
        "kernel.py": f"import pkg.sub\n{LAZY}",
    },
    "one that starts programs, not yet imported": {
        "lazy.py": "import subprocess\ndef get(): return int(subprocess.getoutput('echo 2'))",
        "kernel.py": LAZY,
    },
    "listed pattern": {
        "data/k.cu": "2",
        "kernel.py": "import kernelcache\n@kernelcache.jit_cache(sources='data/*.cu')\n"
        "def inner(): return open('data/k.cu', 'rb').read()\ndef value(): return int(inner())",
    },
    "listed file": {
        "data/k.cu": "2",
        "kernel.py": "import kernelcache\n@kernelcache.jit_cache(sources=['data/k.cu'])\n"
        "def inner(): return open('data/k.cu', 'rb').read()\ndef value(): return int(inner())",
    },
    "file in a listed folder": {
        "data/deep/k.cu": "2",
        "kernel.py": "import kernelcache\n@kernelcache.jit_cache(sources='data')\n"
        "def inner(): return open('data/deep/k.cu', 'rb').read()\ndef value(): return int(inner())",
    },
    "a hash sign in a string": {"kernel.py": "def value(): return int('''\n# 2'''[3:])"},
}


def edit_project(project, files):
    for name, text in (files | {"main.py": MAIN}).items():
        project.write(name, text + "\n")


@pytest.mark.parametrize("case", BY_EDIT)
def test_an_edit_is_seen_and_a_move_is_not(case, project):
    edit_project(project, BY_EDIT[case])
    assert project.run().result == ["2", "2"]
    project.root = shutil.move(project.root, project.base / "moved")
    project.env["KERNELCACHE_DIR"] = shutil.move(project.cache, project.base / "moved cache")
    again = project.run(env={"HOME": "/nonexistent", "USER": "other"})
    assert (again.result, again.compiles, again.warnings) == (["2", "2"], 0, [])
    project.edit(next(iter(BY_EDIT[case])), "2", "3")
    assert project.run().result == ["3", "3"]


def test_comments_moves_and_other_files_cost_no_compile(project):
    edit_project(project, BY_EDIT["helper in another package"] | {"mathlib/other.py": "N = 1"})
    project.edit("mathlib/__init__.py", "from", "from . import other\nfrom")
    project.run()
    project.edit(
        "mathlib/scale.py", "def scale(): return 2", "\n" * 10 + "# it's\ndef scale(): return 2 # 3"
    )
    project.edit("mathlib/other.py", "1", "2")
    assert project.run().compiles == 0


def test_a_branch_that_does_not_run_imports_nothing(project):
    kernel = "def value(rare=False):\n  if rare:\n    import loud\n  return 2"
    edit_project(project, {"kernel.py": kernel, "loud.py": "raise SystemExit(9)"})
    assert [project.run().compiles for _ in range(2)] == [2, 0]


def test_closures_and_modules_with_one_name_are_separate(project):
    for name, value in (("a", 1), ("b", 2)):
        source = f"import kernelcache\n@kernelcache.jit_cache\ndef _compile(): return b'{value}'"
        project.write(f"{name}.py", source)
    main = """
        import a, b, kernelcache, probe
        def make(k):
            return kernelcache.jit_cache(lambda: probe.compiled() or str(k).encode())
        probe.report([a._compile(), b._compile(), make(3)(), make(4)(), make(3)()])
    """
    project.write("main.py", main)
    for compiles in (2, 0):
        run = project.run()
        assert (run.result, run.compiles) == (["1", "2", "3", "4", "3"], compiles)


def test_a_redefinition_without_a_file_runs(project):
    cell = "@kernelcache.jit_cache\ndef build():\n  probe.compiled()\n  return b'%d'\n"
    cell += "probe.report(build())\n"
    first = project.run("-c", "import kernelcache, probe\n" + cell % 1 + cell % 2)
    second = project.run("-c", "import kernelcache, probe\n" + cell % 2 + cell % 3)
    assert (first.results, second.results, second.compiles) == (["1", "2"], ["2", "3"], 1)


CHANGES = {
    "global": "kernel.N = 3",
    "item": "kernel.T['k'][0] = 1",
    "attribute": "kernel.c.k = 1",
    "class attribute": "kernel.C.j = 1",
    "shadowing attribute": "kernel.c.j = 1",
    "function": "kernel.helper = lambda: 1",
    "code": "kernel.helper.__code__ = (lambda x=0: 1).__code__",
    "default": "kernel.helper.__defaults__ = (1,)",
    "cell": "kernel.closure.__closure__[0].cell_contents = 1",
    "variable": "import os; os.environ['EXTRA'] = '1'",
    "builtin": "kernel.abs = lambda x: 3",
    "memo": "kernel.S[0] = 1; kernel.memo.cache_clear(); kernel.memo(); kernel.S[0] = 0",
    "lazily imported module": "import lazy; lazy.N = 1",
    "memo filled again": "kernel.S[0] = 1; kernel.full.cache_clear(); kernel.full();"
    "kernel.S[0] = 0",
    "memo in a lazily imported module": "import lazy; lazy.S[0] = 1; lazy.memo.cache_clear();"
    "lazy.memo(); lazy.S[0] = 0",
    "instance's dict": "kernel.d.__dict__ = {'k': 1}",
    "new property": "kernel.D.k = property(lambda d: 1)",
    "empty slot": "kernel.slots.k = 1",
    "default factory": "kernel.F.default_factory = lambda: 1",
    "enum attribute": "kernel.E.A.k = 1",
    "annotation": "kernel.helper.__annotations__ = {'x': 1}",
    # Without __getattr__, Python 3.14 itself overlooks the property in code that has run before.
    "module's class": "kernel.m.__class__ = type('M', (type(sys),), "
    "{'k': property(lambda m: 1), '__getattr__': lambda m, name: getattr(0, name)})",
}
CHANGING = """
import collections, enum, functools, os, types
N, T, S = 2, {'k': [0]}, [0]
class C: j = 0
c = C(); c.k = 0
def helper(x: 0 = 0): return x
closure = (lambda k: lambda: k)(0)
memo = functools.lru_cache(lambda: S[0])
full = functools.cache(lambda: S[0]); full()
class D: pass
class Slots: __slots__ = ('k',)
class E(enum.Enum): A = 1
d, slots, m, F = D(), Slots(), types.ModuleType('m'), collections.defaultdict(int)
d.k = m.k = E.A.k = 0
def value():
    import lazy
    extra = int(os.environ.get('EXTRA', 0))
    extra += full() + lazy.memo() + d.k + getattr(slots, 'k', 0) + F.copy()[0] + E.A.k + m.k
    extra += helper.__annotations__.get('x', 0)
    return abs(N + T['k'][0] + c.k + c.j + helper() + closure() + memo() + extra + lazy.N)
"""


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_between_two_calls_neither_reads_nor_leaves_a_stale_entry(case, project):
    lazy = "import functools\nN, S = 0, [0]\nmemo = functools.cache(lambda: S[0])"
    edit_project(project, {"kernel.py": CHANGING, "lazy.py": lazy})
    project.edit(
        "main.py",
        "probe.report([build(1), build(2)])",
        textwrap.dedent("""
        import kernel, sys
        first = build(1)
        exec(sys.argv[1])
        probe.report([first, build(2)])
    """),
    )
    for change, second in [(CHANGES[case], "3"), ("", "2"), (CHANGES[case], "3")]:
        run = project.run("main.py", change)
        assert run.result == ["2", second]


def test_an_answer_from_memory_passes_on_that_it_read_a_computed_variable(project):
    kernel = """import kernelcache, os
@kernelcache.jit_cache
def inner(): return os.environ['knob'.upper()].encode()
def value(): return int(inner())"""
    knob_project(project, kernel)
    project.edit("main.py", "[build(1), build(2)]", "[*map(build, __import__('sys').argv[1:])]")
    assert project.run("main.py", 1, 2).result == ["2", "2"]
    assert project.run("main.py", 2, env={"KNOB": 3}).result == ["3"]


def test_one_key_runs_again_only_when_a_computed_variable_may_have_changed(project):
    main = """
        import kernelcache, os, probe
        def build():
            probe.compiled()
            return os.environ['knob'.upper()].encode()
        for os.environ["KNOB"] in "223":
            probe.report(kernelcache.compile_and_cache(0, build))
    """
    project.write("main.py", main)
    run = project.run()
    assert (run.results, run.compiles) == (["2", "2", "3"], 2)


EQUAL = """
import functools, kernelcache, probe, sys

for size in (None, 8):
    literal = functools.lru_cache(size)(lambda number, suffix: f"{number}{suffix}")
    literal.__qualname__ = f"literal{size}"

    @kernelcache.jit_cache
    def build(size, text):
        return literal(eval(text, {}), "f")

    for text in sys.argv[1:]:
        probe.report([build(size, text), build.cache_info().misses])
"""


def test_which_of_two_equal_arguments_reached_a_memo_first_counts(project):
    def results(*args):
        found = project.run("main.py", *args).results
        assert found[: len(args)] == found[len(args) :]
        return found[: len(args)]

    project.write("main.py", EQUAL)
    assert results("1", "1.0", "2", "(2)") == [["1f", 1], ["1f", 2], ["2f", 3], ["2f", 4]]
    assert results("1.0", "(2)") == [["1.0f", 1], ["2f", 1]]
    assert results("True", "1.0", "2") == [["Truef", 1], ["Truef", 2], ["2f", 2]]
    assert "an earlier argument of the memo" in " ".join(e["reason"] for e in project.events())


@needs("numpy")
def test_what_changes_after_several_memory_hits_counts(project):
    main = """
        import dataclasses, kernelcache, numpy, probe
        @dataclasses.dataclass(frozen=True)
        class Frozen: x: int
        class Plain(Frozen): y = 0
        array, given = numpy.zeros(1, [("a", "i4")]), Plain(1)
        tell = kernelcache.jit_cache(lambda o: f"{o.y} {array.dtype.names} {array.flags.writeable}")
        for edit in ("given.y = 2", "array.dtype.names = ('b',)", "array.flags.writeable = False"):
            tell(given), tell(given), tell(given), exec(edit)
            probe.report(tell(given))
    """
    project.write("main.py", main)
    assert project.run().results == ["2 ('a',) True", "2 ('b',) True", "2 ('b',) False"]


@needs("numpy")
def test_arguments_that_are_equal_but_can_be_told_apart(project):
    main = """
        import kernelcache, numpy, probe
        def tell(a, b): return repr([a is b, a, *(getattr(a, n, 0) for n in ("metadata", "char"))])
        cached, one = kernelcache.jit_cache(tell), [1]
        for a, b in [
            (one, one), (one, [1]), (set([0, 8]), 0), (set([8, 0]), 0), (numpy.dtype("l"), 0),
            (numpy.dtype("q"), 0), (numpy.dtype("l", metadata={"bits": 4}), 0),
        ]:
            probe.report(cached(a, b) == tell(a, b))
    """
    project.write("main.py", main)
    assert project.run().results == [True] * 7


def test_the_hash_seed_and_line_numbers_count_only_for_code_that_can_tell(project):
    main = """
        import kernelcache, probe
        NAMES = set("abcdefgh")
        def listed(): return [*NAMES]
        def made(): return "".join({name + "x" for name in "abcdefgh"} - {"ax"})
        def tested(): return "a" in NAMES, sorted(NAMES | {"z"})
        def line(): return tested.__code__.co_firstlineno
        def text(function): return repr(function())
        for function in (listed, made, tested, line):
            cached = kernelcache.jit_cache(text)
            probe.report([cached(function) == text(function), cached.cache_info().misses])
    """
    project.write("main.py", main)
    project.run(env={"PYTHONHASHSEED": 1})
    project.edit("main.py", "NAMES = ", "# A comment.\nNAMES = ")
    assert project.run(env={"PYTHONHASHSEED": 2}).results == [[True, n] for n in (1, 1, 0, 1)]


def test_how_a_set_was_filled_counts_under_one_hash_seed(project):
    main = """
        import itertools, kernelcache, probe, sys
        pairs = itertools.combinations("abcdefghi", 2)
        a, b = next((a, b) for a, b in pairs if [*{a, b}] != [*{b, a}])
        NAMES = {a, b} if sys.argv[1:] else {b, a}
        def listed(names): return "".join(names or NAMES)
        probe.report([kernelcache.jit_cache(listed)(one) == listed(one) for one in (NAMES, 0)])
    """
    project.write("main.py", main)
    for more in ([], ["other"]):
        assert project.run("main.py", *more, env={"PYTHONHASHSEED": 1}).result == [True, True]
    assert "how the set was filled" in project.reason()


def test_an_argument_that_may_be_compared_with_is_gets_no_shortcut(project):
    main = """
        import dataclasses, enum, kernelcache, probe, sys
        sys.path.append("site-packages")
        import installed
        @dataclasses.dataclass(frozen=True)
        class Tile: n: int
        Mode, DEFAULT, TABLE = enum.Enum("Mode", "FAST"), Tile(1), {"sizes": [1]}
        def named(a, b): return str(a is DEFAULT)
        def held(a, b): return str(a is TABLE["sizes"])
        def pair(a, b): return str(a is b)
        def by_id(a, b): return str(id(a) == id(DEFAULT))
        def either(a, b): return str((None if b else a) is (DEFAULT if a else None))
        exec("def no_source(a, b): return str(a is DEFAULT)")
        def harmless(a, b): return str([a is None, b is Mode.FAST, type(a) is type(b), DEFAULT])
        is_same, two = len(sys.argv) > 1, Tile(2)
        one = DEFAULT if is_same else Tile(1)
        for function, a, b in [
            *((function, one, 0) for function in (named, by_id, either, no_source)),
            (lambda a, b: str(installed.same(a, DEFAULT)), one, 0),
            (held, TABLE["sizes"] if is_same else [1], 0),
            (pair, two, two if is_same else Tile(2)),
            (named, two, 0), (harmless, DEFAULT, DEFAULT),
        ]:
            cached = kernelcache.jit_cache(function)
            probe.report([cached(a, b) == function(a, b), cached.cache_info().misses])
    """
    project.write("main.py", main)
    project.write("site-packages/installed.py", "def same(a, b): return a is b")
    assert "`is` an equal one" in project.run().warnings[0]
    assert project.run("main.py", "same").results == [[True, n] for n in (*[1] * 7, 0, 0)]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_the_order_of_a_listing_counts_unless_it_is_sorted(project):
    main = """
        import glob, os, pathlib, kernelcache, probe, sys
        FOLDER = pathlib.Path(sys.argv[1])
        for name in sys.argv[2]:
            (FOLDER / name).unlink(missing_ok=True), (FOLDER / name).touch()
        def listed(): return os.listdir(FOLDER)
        def first(): return glob.glob(f"{FOLDER}/*")[0]
        def keyed(): return sorted(os.listdir(FOLDER), key=len)
        def walked(): return sorted(os.walk(FOLDER))
        def ordered(): return sorted(path.name for path in FOLDER.glob("*"))
        def tested(): return "a" in os.listdir(FOLDER), len(list(FOLDER.iterdir()))
        def text(function): return repr(function())
        for function in (listed, first, keyed, walked, ordered, tested):
            cached = kernelcache.jit_cache(text)
            probe.report([cached(function) == text(function), cached.cache_info().misses])
    """
    project.write("main.py", main)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # it lists by age
        project.run("main.py", folder, "ab")
        assert project.run("main.py", folder, "ab").results == [[True, 0]] * 6
        swapped = project.run("main.py", folder, "ba").results
        assert swapped == [[True, n] for n in (1, 1, 1, 1, 0, 0)]


@pytest.mark.parametrize(
    "use", ["lazy.N", "[lazy]", "TABLE[0].N", "globals()['lazy']", "imported()"]
)
def test_a_lazy_module_that_the_call_does_not_use_is_not_run(use, project):
    kernel = f"""
        import importlib.util, sys
        spec = importlib.util.find_spec("heavy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        lazy = sys.modules["heavy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(lazy)
        TABLE = [lazy]
        def imported():
            from heavy import N
        def value(): return {use} if len(TABLE) > 1 else 2
    """
    edit_project(project, {"kernel.py": kernel, "heavy.py": "print('it ran')"})
    project.edit("main.py", "build(2)", "build(2), build(2)")
    run = project.run()
    assert run.result == ["2"] * 3 and "it ran" not in run.stdout


def test_a_weakly_held_object_is_not_kept_alive(project):
    kernel = "import weakref\nclass C: pass\nc = C(); R = weakref.ref(c)\n"
    edit_project(project, {"kernel.py": kernel + "def value(): return 2 + (R() is None)"})
    project.edit("main.py", "build(2)", "exec('import kernel; del kernel.c') or build(2)")
    assert project.run().result == ["2", "3"]


def test_a_change_by_another_thread_during_the_call_is_not_stored(project):
    project.write("config.py", "N = 2")
    main = """
        import config, kernelcache, probe, sys, threading
        started, changed = threading.Event(), threading.Event()
        @kernelcache.jit_cache
        def build():
            started.set()
            changed.wait()
            return str(config.N).encode()
        def change(n):
            started.wait()
            config.N = n
            changed.set()
        threading.Thread(target=change, args=[int(sys.argv[1])]).start()
        probe.report(build())
    """
    project.write("main.py", main)
    assert [project.run("main.py", n).result for n in (3, 2)] == ["3", "2"]


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_file_edited_after_its_import_leaves_no_entry(when, project):
    edit_project(project, {"kernel.py": "def value(): return 2"})
    edit = "open('kernel.py', 'w').write('def value(): return 3')"
    place = "probe.report(" if when == "before" else "probe.compiled()"
    project.edit("main.py", place, f"{edit}; {place}")
    assert project.run().result == ["2", "2"]
    assert "kernel.py changed after it was imported" in project.reason()
    assert project.entries("result") == []
    assert project.run().result == ["3", "3"]


def test_a_swapped_compiler_or_flag_is_a_miss_that_names_it(project):
    kernel = (
        "import subprocess\ndef value(): return int(subprocess.check_output(['nvcc', '-cubin']))"
    )
    edit_project(project, {"kernel.py": kernel, "bin/ptxas": "#!/bin/sh\necho 2"})
    sum = "echo $(($(ptxas) + ${NVCC_APPEND_FLAGS:-0}))"
    project.write("nvcc.c", f'#include <stdlib.h>\nint main() {{ return system("{sum}"); }}')
    project.spawn("gcc", "nvcc.c", "-o", "bin/nvcc").finish()
    for tool in (project.root / "bin").iterdir():
        tool.chmod(0o755)
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
    assert [project.run().compiles for _ in range(2)] == [2, 0]
    project.edit("bin/ptxas", "2", "3")
    assert (project.run().result, project.reason()) == (["3", "3"], "compiler nvcc changed")
    assert project.run(env={"NVCC_APPEND_FLAGS": 1}).result == ["4", "4"]
    assert project.reason() == "variable NVCC_APPEND_FLAGS was unset, now 1"


@pytest.mark.parametrize(
    ("kernel", "lazy", "reason"),
    [
        (
            LAZY,
            "N = int(open('n').read())\ndef get(): return N",
            "lazy reads n when it is imported",
        ),
        (
            "import sys\ndef value():\n  sys.path.append('sub')\n  import late\n  return late.N",
            "",
            "it imports late",
        ),
    ],
)
def test_an_import_that_is_not_as_expected_stores_nothing(kernel, lazy, reason, project):
    edit_project(project, {"kernel.py": kernel, "lazy.py": lazy, "n": "2", "sub/late.py": "N = 2"})
    assert project.run().result == ["2", "2"]
    assert reason in project.events()[0]["reason"]
    project.write("n", "3"), project.write("sub/late.py", "N = 3")
    assert project.run().result == ["3", "3"]


@pytest.mark.parametrize(
    "command",
    ["'nvcc 2>&1', shell=True", "['timeout', '60', 'nvcc']", "[f'{os.getcwd()}/bin/nvcc']"],
)
def test_a_compiler_is_seen_however_it_is_started(command, project):
    kernel = f"import os, subprocess as sp\ndef value(): return int(sp.check_output({command}))"
    real = project.write("real/nvcc", "#!/bin/sh\necho 2")
    edit_project(project, {"kernel.py": kernel, "bin/nvcc": f"#!/bin/sh\nexec {real}"})
    for tool in (real, project.root / "bin/nvcc"):
        tool.chmod(0o755)
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
    assert [project.run().compiles for _ in range(2)] == [2, 0]
    project.edit("real/nvcc", "2", "3")
    assert project.run().result == ["3", "3"]
    assert "compiler nvcc" in project.reason()


def test_local_imports_whose_memos_lead_to_each_other(project):
    module = """
        import functools
        K = 1
        def other():
            import {0}
            return {0}.K
        memo = functools.cache(lambda: other)
        def get(): return memo()()
    """
    project.write("left.py", module.format("right"))
    project.write("right.py", module.format("left"))
    value = "def value():\n  import left, right\n  return left.get() + right.get()"
    project.write("kernel.py", value)
    main = MAIN.replace(".encode()", "")
    project.write("main.py", main)
    cold, warm = project.run(), project.run()
    assert (cold.result, cold.compiles, cold.warnings) == (["2", "2"], 2, [])
    assert (warm.result, warm.compiles) == (["2", "2"], 0)
    # A miss imports both modules, and then one of them changes.
    changes = ("left.K = 2", "right.K = 2", "left.other.__code__ = (lambda: 2).__code__")
    for n, change in enumerate(changes, 3):
        start = f"build({n})\nimport left, right\n{change}\nprobe.report("
        project.write("main.py", main.replace("probe.report(", start))
        assert project.run().result == ["3", "3"]


def test_code_with_an_opcode_that_the_scan_does_not_know_is_not_stored(project):
    """As a later Python has them. This one is in a function that does not run."""
    kernel = f"""
def rare(): pass
raw = rare.__code__.co_code
rare.__code__ = rare.__code__.replace(co_code=raw + bytes([{NEW_OPCODE}, 0]))
def value(): return rare and KNOB"""
    knob_project(project, kernel)
    assert (project.run().result, project.entries("result")) == (["2", "2"], [])
    assert "kernel.rare has bytecode that we cannot read" in project.reason()


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with Python 3.15")
@pytest.mark.parametrize("start", ["lazy from helper import N", "__lazy_modules__ = ['helper']"])
def test_an_edit_behind_a_lazy_import_is_seen(start, project):
    start += "\nfrom helper import N" * ("__" in start)
    edit_project(project, {"helper.py": "N = 2", "kernel.py": f"{start}\ndef value(): return N"})
    assert project.run().result == ["2", "2"]
    project.edit("helper.py", "2", "3")
    assert project.run().result == ["3", "3"]


@needs("numpy")
def test_a_view_that_is_stretched_over_its_base_is_not_stale(project):
    main = """
        import sys, numpy, kernelcache, probe
        FIRST = numpy.array([1, int(sys.argv[1])])[:1]
        stretched = lambda: str(numpy.lib.stride_tricks.as_strided(FIRST, (2,), (8,))[1])
        probe.report(kernelcache.jit_cache(stretched)())
    """
    project.write("main.py", main)
    assert [project.run("main.py", number).result for number in "23"] == ["2", "3"]
