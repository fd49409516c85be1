"""A call out of scanned code is pure, or is asked again before a hit, or forbids the shortcut."""

import json
import re
import subprocess
import sys
import sysconfig
from fnmatch import fnmatch

import pytest
from cute_programs import HOST
from harness import TESTS, needs

_MODULES = {*sys.stdlib_module_names, "numpy", "torch", "jax"}


def case(read, change="", setup="", before="", forbids=None, source=None):
    """`value()` returns `read`. With `forbids`, nothing is stored, and the reason holds that text.

    Otherwise a second process hits. In any case, `change` must not leave the old result.
    """

    def with_imports(text):
        used = _MODULES & set(re.findall(r"(?<![\w.'])(\w+)[.,)\]]", text))
        return "".join(f"import {name}\n" for name in sorted(used)) + text

    source = source or with_imports(f"{setup}\ndef value(): return {read}")
    return source, with_imports(before), with_imports(change), forbids


def check(project, cases, *preloaded):
    project.write("cases.json", json.dumps({title: one[:3] for title, one in cases.items()}))
    run, wrong = project.run(TESTS / "programs/call_cases.py", *preloaded), []
    for title, (cold, warm, changed, plain) in run.result.items():
        _, _, change, forbids = cases[title]
        is_right = changed[0] == plain != "failed" and (plain != cold[0] or not change)
        if forbids is None:
            is_right &= warm[:2] == [cold[0], 0]
        else:
            is_right &= (warm[1] == 1 or forbids in warm[2]) and forbids in cold[2]
        wrong += [] if is_right else [f"{title}: {cold} {warm} {changed} {plain}"]
    assert not wrong, "\n".join(wrong) + run.stderr[-3000:] * ("failed" in str(wrong))


@needs("jinja2")
def test_jinjas_defaults(project):
    read = "jinja2.Template('{{ dict(b=1, a=2)|tojson|upper }}').render()"
    changes = {
        "a policy": "jinja2.defaults.DEFAULT_POLICIES['json.dumps_kwargs'] = {}",
        "a filter": "jinja2.defaults.DEFAULT_FILTERS['upper'] = lambda text: 'K'",
    }
    jinja = "import jinja2\n"
    check(project, {title: case(read, jinja + text, jinja) for title, text in changes.items()})


def drawn(read, setup="", forbids="random.random", **more):
    seeds = {"before": "random.seed(1)", "change": "random.seed(2)"}
    return case(read, setup=setup, forbids=forbids, **seeds, **more)


def limit(read, setup="", **more):
    return case(read, "sys.setrecursionlimit(2000)", setup, **more)


FROM = "from random import random as draw\n"
LOCAL = "def value():\n  {}\n  return {}".format
SERVER = """
server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=lambda: server.accept()[0].send(b"2")).start()
os.environ["PORT"] = str(server.getsockname()[1])
"""
TABLE = "c = sqlite3.connect('k.db'); c.execute('pragma user_version = {}'); c.close()".format
CODEC = "codecs.register({'kk': codecs.CodecInfo(lambda *_: (b'k', 1), None)}.get)"
ROUND_UP = "ctypes.CDLL('libm.so.6').fesetround(0x800 if os.uname()[4] == 'x86_64' else 0x400000)"
SUB = "os.makedirs('sub', exist_ok=True); os.chdir('sub')"

STANDARD = {
    "pure": case("math.gcd(4, 6), json.dumps(sorted(itertools.permutations('ab')))"),
    "the clock and a temporary name": case("time.time() > 0 < os.getpid() < uuid.uuid4().int"),
    "paths": case("os.path.normpath(os.path.join('a', '..', 'b')), os.path.exists('none')"),
    "a generator of its own": case("random.Random(1).random()"),
    "a line that does not run": case("f(0)", setup="def f(n):\n  if n:\n    random.random()"),
    "the order of a module's names": case(
        "[n for n in vars(M) if n[0] != '_']", "sys.k = 'ba'", before="sys.k = 'ab'",
        setup="M = types.ModuleType('m'); vars(M).update(dict.fromkeys(sys.k))"),
    "the order of a function's attributes": case(
        "[*vars(f)]", "sys.k = 'ba'", "f = lambda: 0; vars(f).update(dict.fromkeys(sys.k))",
        before="sys.k = 'ab'"),
    "a module's annotations": case(
        "typing.get_type_hints(M)", "sys.k = int", before="sys.k = float",
        setup="M = types.ModuleType('m'); M.__annotations__ = {'x': sys.k}"),
    "another value for an enum's member": case(
        "E(3).name", "sys.k = 'b'", "E = enum.Enum('E', 'a b'); E._value2member_map_[3] = E[sys.k]",
        before="sys.k = 'a'"),
    "a function that does not run": case("f and 2", setup="def f(): socket.socket()"),
    "a question that is not asked": case(
        "f and 2", before="sys.setrecursionlimit(1000 + os.getpid() % 999)",
        setup="def f(): sys.getrecursionlimit()"),
    "a method with the same name": case(
        "f and o.random()",
        setup="class C:\n  def random(s): return 2\no, f = C(), lambda: print(random)"),
    "a name that only looks like a thread": case(
        "f(0)", setup="class A: Thread = 0\ndef f(n):\n  if n or A.Thread:\n    random.random()"),
    "a feature test": case("hasattr(os, 'fork'), getattr(os, 'nothing', 2)"),
    "an annotation": case(
        "C().k", setup="@dataclasses.dataclass\nclass C: k: socket.socket = None"),
    "question": limit("sys.getrecursionlimit()"),
    "question by its own name": limit("f()", "from sys import getrecursionlimit as f"),
    "question in a table": limit("T[0]()", "T = [sys.getrecursionlimit]"),
    "question in a memo": limit("f()", "f = functools.cache(lambda: sys.getrecursionlimit())"),
    "question by getattr beside a thread": limit(
        "threading.Thread and getattr(sys, 'getrecursionlimit')()"),
    "question in a loop": limit("sum(sys.getrecursionlimit() for _ in range(20000))"),
    "question on a pool": limit(
        "ThreadPoolExecutor().submit(lambda: sys.getrecursionlimit()).result()",
        "from concurrent.futures import ThreadPoolExecutor"),
    "question in a module not yet imported": limit("", source=LOCAL("import asks", "asks.get()")),
    "question as an argument": case(
        "", "os.environ['LOGNAME'] = 'other'",
        source="import getpass\nGIVEN = [getpass.getuser]\ndef value(f): return f()"),
    "attribute of a standard class": case(
        "string.Template.delimiter", "string.Template.delimiter = '%'"),
    "a patch of a method that the library calls": case(
        "json.dumps([1])", "json.JSONEncoder.encode = lambda self, o: 'patched'"),
    "a patch of a function that the library calls": case(
        "textwrap.fill('a b')", "textwrap.TextWrapper = lambda **k: mock.Mock(fill=str.upper)",
        before="from unittest import mock"),
    "an edited patch": case(
        "shlex.join('ab')", "N = 'y'", before="N = 'x'; shlex.quote = lambda s: N"),
    "a patch behind a local import": case(
        "", "shlex.quote = str.upper", source=LOCAL("import shlex", "shlex.join('ab')")),
    "a patched constant": case("json.dumps([1, 2])", "json.JSONEncoder.item_separator = ';'"),
    "one library function for another": case(
        "textwrap.fill('a')", "textwrap.TextWrapper.fill = textwrap.TextWrapper.wrap"),
    "a patch that it cannot reach": case(
        "json.dumps(1)", before="shlex.quote = (lambda n: lambda s: n)(os.getpid())"),
    "a class that is registered with the library's": case(
        "issubclass(other.C, numbers.Real)", "import other; numbers.Integral.register(other.C)",
        "import other"),
    "the newest file": case(
        "max('ab', key=os.path.getmtime)", "os.utime('a', (3, 3))",
        before="for n, p in enumerate('ab'): open(p, 'w').close(); os.utime(p, (n, n))"),
    "a warning that raises": case(
        "f()", "warnings.simplefilter('error')",
        "def f():\n  try: warnings.warn('slow')\n  except UserWarning: return 1"),
    "a dialect": case(
        "[*csv.reader(['1,2;3'], 'k')]", "csv.register_dialect('k', delimiter=';')",
        before="csv.register_dialect('k')"),
    "a prefix of XML": case(
        "T.tostring(T.Element('{u}a'))", "import xml.etree.ElementTree as T\n"
        "T.register_namespace('k', 'u')", "import xml.etree.ElementTree as T"),
    "the locale's encoding": case(
        "open(__file__).encoding",
        "" if sys.flags.utf8_mode else "locale.setlocale(locale.LC_ALL, 'C')",
        before="locale.setlocale(locale.LC_ALL, 'C.UTF-8')"),
    "a handler of errors": case(
        "chr(233).encode('ascii', 'k')", "codecs.register_error('k', lambda e: ('b', e.end))",
        before="codecs.register_error('k', lambda e: ('a', e.end))"),
    "one of Python's handlers under another name": case(
        "chr(233).encode('ascii', 'k')", "codecs.register_error('k', codecs.ignore_errors)",
        before="codecs.register_error('k', codecs.replace_errors)", forbids="replace_errors"),
    "the depth of the caller": case(
        "f()", setup="def f():\n  try: return 2\n  except RecursionError: pass",
        forbids="RecursionError"),
    "a codec": case("'a'.encode('kk')", before=CODEC, forbids="the codec kk"),
    "a library's list": case(
        "urllib.parse.urljoin('k://a/b', 'c')", "P.uses_relative += ['k']; P.uses_netloc += ['k']",
        "import urllib.parse", "import urllib.parse as P"),
    "a library's table, behind a local import": case(
        "", "html.entities.html5['lt;'] = 'k'",
        source=LOCAL("import html", "html.unescape('&lt;')")),
    "a library's object": case("reprlib.repr([1] * 9)", "reprlib.aRepr.maxlist = 2"),
    "a private object": case("json.dumps([1, 2])", "json._default_encoder.item_separator = ';'"),
    "a table in a class": case(
        "configparser.ConfigParser().BOOLEAN_STATES.get('k')",
        "configparser.RawConfigParser.BOOLEAN_STATES['k'] = True"),
    "a registry": case(
        "len(shutil.get_archive_formats())", "shutil.register_archive_format('k', print)"),
    "a function in a registry": case(
        "pprint.pformat([1] * 99)", "N = 'b'",
        before="N = 'a'; pprint.PrettyPrinter._dispatch[list.__repr__] = "
        "lambda s, o, out, *_: out.write(N)"),
    "a registry that an unrelated import fills": case(
        "copy.copy([1])", before="copyreg.pickle(type(f'C{os.getpid()}', (), "
        "{'__module__': 'decimal'}), repr)"),
    "the error that is being handled": case("sys.exc_info()", forbids="sys.exc_info"),
    "rounding": case("N / 3", ROUND_UP, "N = 1.0"),
    "the order of a set of floats": case(
        "[*S]", "sys.k = -1", "S = set([0.0, 8.0][:: getattr(sys, 'k', 1)])"),
    "affinity": case("len(os.sched_getaffinity(0))"),
    "working folder": case("os.getcwd()[-3:]", SUB),
    "Path.cwd": case("pathlib.Path().cwd().name", SUB),
    "home": case("pathlib.Path.home().name", "os.environ['HOME'] = '/elsewhere'"),
    "time zone": case("time.localtime(0).tm_hour", "os.environ['TZ'] = 'XXX-5'; time.tzset()"),
    "decimal": case("decimal.Decimal(1) / 3", "decimal.getcontext().prec = 3"),
    "a quiet log level": case(
        "logging.getLogger(__name__).level, logging.getLogger('k').isEnabledFor(30)",
        "logging.getLogger('k').setLevel(40)"),
    "a path made absolute": case("os.path.abspath('k')", SUB),
    "search path": case("len(sys.path)", "sys.path.append('more')"),
    "a module that only holds sys": case(
        "", before="sys.path.append(str(os.getpid()))",
        source="import os, sys, threading\nT = [os]\n"
        "def value(): return T[0].path.sep, sys.maxsize > 0 or threading.Thread()"),
    "sys by way of another module": case(
        "len(T[0].sys.path)", "sys.path.append('more')", "T = [os]"),
    "a variable that an import sets beside a copy of all": case(
        "", "os.environ['K_B'] = '1'", source=LOCAL(
            "import os, sets, subprocess; env = {**os.environ}; subprocess.call('true', env=env)",
            "env.get('K_' + 'b'.upper())")),
    "global generator": drawn("random.random()"),
    "by its own name": drawn("draw()", FROM, forbids="andom"),
    "a method of it": drawn("random.randint(0, 10**9)", forbids="random.randint"),
    "given to map": drawn("[*map(random.gauss, [0], [1])]", forbids="random.gauss"),
    "in a table": drawn("T['k']()", "T = {'k': random.random}", forbids="andom"),
    "in a default": limit("f()", "def f(g=sys.getrecursionlimit): return g()"),
    "in a partial": limit("f()", "f = functools.partial(sys.getrecursionlimit)"),
    "in a field": limit("o.k()", "o = types.SimpleNamespace(k=sys.getrecursionlimit)"),
    "named and in a table": limit(
        "g and T[0]()", "f = sys.getrecursionlimit; T = [f]\ndef g(): f"),
    "in a closure": drawn("f()", "f = (lambda m: lambda: m.random())(random)"),
    "through another module": limit("other.ask()", "import other"),
    "a module in a variable": drawn("f(random)", "def f(m): return m.random()"),
    "a module in a list": drawn("T[0].random()", "T = [random]"),
    "getattr": drawn("getattr(random, 'random')()"),
    "getattr of a variable": drawn("f('RANDOM'.lower())", "def f(n): return getattr(random, n)()"),
    "computed getattr": drawn("getattr(random, 'RANDOM'.lower())()", forbids="computed attribute"),
    "vars": drawn("vars(random)['random']()"),
    "globals()": limit("globals()['F'.lower()]()", "from sys import getrecursionlimit as f"),
    "eval": drawn("eval('random.random()')", "import random"),
    "class body": drawn("f()", "def f():\n  class C: k = random.random()\n  return C.k"),
    "local import": drawn("", source=LOCAL("import random as r", "r.random()")),
    "local import of a function": drawn("", source=LOCAL(FROM[:-1], "(lambda: draw())()")),
    "local import on one line": drawn(
        "", source="def value(): import random as r; return r.random()"),
    "on import": drawn("", source=LOCAL("import draws", "draws.N")),
    "on a thread": drawn(
        "f([])", "def f(out):\n  t = threading.Thread(target=lambda: out.append(random.random()))\n"
        "  t.start(); t.join(); return out"),
    "a generator made earlier": case("G.random()", setup="G = random.Random(1)", forbids="Random"),
    "a module that nothing has imported": case(
        "", source=LOCAL("import pwd", "pwd.getpwuid(0)[0]"), forbids="getpwuid"),
    "a server": case(
        "socket.create_connection(('127.0.0.1', int(os.environ['PORT']))).recv(1)",
        before=SERVER, forbids="socket.create_connection"),
    "a counter that it reads": case(
        "NAMES.append(0) or len(NAMES)", setup="NAMES = []", forbids="changes NAMES"),
    "a counter in a closure": case(
        "f()", forbids="changes n", setup="def make(n):\n  def f():\n    nonlocal n\n"
        "    n += 1\n    return n\n  return f\nf = make(0)"),
    "a counter in an object": case(
        "f(o)", forbids="changes k",
        setup="o = types.SimpleNamespace(k=0)\ndef f(x):\n  x.k += 1\n  return x.k"),
    "a table of counters": case(
        "f()", forbids="changes T",
        setup="T = {}\ndef f():\n  T['k'] = T.get('k', 0) + 1\n  return T['k']"),
    "an iterator that it advances": case("next(C)", setup="C = iter([1, 2])", forbids="changes C"),
    "a registry that another function reads": case(
        "T.update(k=1)", setup="T = {}\ndef emit(): return [*T]", forbids="changes T"),
    "a list that another function reads": case(
        "L.append(1)", setup="L = []\ndef emit(): return L[0]", forbids="changes L"),
    "a log that is only counted": case("L.append(1)", setup="L = []\ndef n(): return len(L)"),
    "a variable that it sets": case("os.environ.setdefault('K', '1')", forbids="the variable K"),
    "a variable that it puts back": case(
        "f()", setup="def f(): os.environ['K'] = '1'; del os.environ['K']"),
    "counters that it only writes": case(
        "f()", setup="n, T, L = 0, {'k': 0}, []\n"
        "def f():\n  global n\n  n += 1; T['k'] += 1; L.append(0)"),
    "a table of results, and a value set on first use": case(
        "f(1)", setup="T, N = {}, None\ndef f(k):\n  global N\n  N = N or 2\n"
        "  if k not in T: T[k] = N\n  return T[k]"),
    "a memo whose constant it changes for a moment": case(
        "f()", forbids="may change N", setup="N = 2; memo = functools.cache(lambda: N)\n"
        "def f():\n  global N\n  N = 3; memo(); N = 2"),
    "a memo whose variable it changes for a moment": case(
        "f()", forbids="may change environ", setup="memo = functools.cache(lambda: os.getenv('K'))"
        "\ndef f():\n  os.environ['K'] = '1'; memo(); del os.environ['K']"),
    "a memo beside other changes": case(
        "f()", setup="memo = functools.cache(lambda: os.getenv('K'))\n"
        "def f():\n  env = {'A': os.environ.get('A')}; env['K'] = memo()"),
    "a list of a module that it imports": case(
        "", forbids="changes NAMES",
        source="def value():\n  import names\n  return names.new()"),
    "a database": case(
        "sqlite3.connect('k.db').execute('pragma user_version').fetchone()", TABLE(3),
        before=TABLE(2), forbids="sqlite3.connect"),
    "the thread's name": case(
        "threading.current_thread().name", "threading.current_thread().name = 'x'",
        forbids="threading.current_thread"),
    "the collector": case("gc.isenabled()", "gc.disable()", forbids="gc.isenabled"),
    "stat by its own name": case("f('.').st_ino", setup="from os import stat as f", forbids="stat"),
    "the C library": case("C.getppid() > 0", setup="C = ctypes.CDLL('libc.so.6')", forbids="libc"),
}  # fmt: skip


def test_the_standard_library(project):
    project.write("other.py", "from sys import getrecursionlimit as ask\nclass C: pass")
    project.write("asks.py", "import sys\ndef get(): return sys.getrecursionlimit()")
    project.write("names.py", "NAMES = []\ndef new(): return NAMES.append(0) or len(NAMES)")
    project.write("sets.py", "import os\nos.environ['K_A'] = '1'")
    project.write("draws.py", "import random\nN = random.random()")
    check(project, STANDARD)


EXTENSION = r"""
#include <Python.h>
static PyObject *first(PyObject *self, PyObject *path) {
    FILE *file = fopen(PyUnicode_AsUTF8(path), "r");
    return PyLong_FromLong(fgetc(file) - '0');
}
static PyObject *twice(PyObject *self, PyObject *n) { return PyNumber_Add(n, n); }
static PyObject *knob(PyObject *self, PyObject *_) { return PyUnicode_FromString(getenv("K")); }
static PyMethodDef methods[] = {
    {"first", first, METH_O}, {"twice", twice, METH_O}, {"knob", knob, METH_O}, {0}};
int two(void) { return 2; }
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, -1, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


def reads(read, setup="", **more):
    write = "open('n.txt', 'w').write('{}')".format
    return case(read, write(3), f"import kernelcache, native\n{setup}", write(2), **more)


DECLARE = "kernelcache.depends_on('native.c') or "


NATIVE = {
    "a variable that it finds by itself": case(
        "native.knob(0)", "os.environ['K'] = 'b'", "import native", "os.environ['K'] = 'a'",
        forbids="the native code of native.knob"),
    "through ctypes": case(
        "C.two()", setup="C = ctypes.CDLL('./native.so')",
        forbids="the native code of native.so"),
    "a line that does not run": reads("f(0)", "def f(n):\n  if n:\n    native.twice(n)\n"
        "  return open('n.txt').read()"),
    "imported late": reads(
        "", source=LOCAL("from native import first", "first('n.txt')"), forbids="native.first"),
    "given to map": reads("[*map(native.first, ['n.txt'])]", forbids="native.first"),
    "in a table": reads("T[0]('n.txt')", "T = [native.first]", forbids="native.first"),
    "declared, with a constant path": reads(f"{DECLARE}native.first('n.txt')"),
    "declared, with a path in a variable": reads(
        f"{DECLARE}f('N.TXT'.lower())", "def f(p): return native.first(p)"),
    "declared, with a path in a field": reads(
        f"{DECLARE}f(o.p)", "f, o = native.first, argparse.Namespace(p='n.txt')"),
    "declared, with a computed path": reads(
        "kernelcache.depends_on('n.txt') or native.first('N.TXT'.lower())"),
}  # fmt: skip


def test_an_extension_forbids_the_shortcut_until_what_it_reads_is_declared(project):
    source, include = project.write("native.c", EXTENSION), sysconfig.get_path("include")
    command = ["gcc", "-shared", "-fPIC", f"-I{include}", source, "-o", project.root / "native.so"]
    subprocess.run(command, check=True)
    check(project, NATIVE)


SAVE = "numpy.full(1, {}, 'int8').tofile('n.bin')".format
NUMPY = {
    "arithmetic": case("int(numpy.linalg.norm(numpy.arange(4) * numpy.ones(4, numpy.int8)))"),
    "a table": case("int(A.sum() + N)", setup="A, N = numpy.ones(2), numpy.int8(1)"),
    "a generator of its own": case("numpy.random.default_rng(0).integers(9)"),
    "printing": case("str(A)", "numpy.set_printoptions(precision=2)", "A = numpy.ones(1) / 3"),
    "a formatter": case(
        "str(A)", "sys.k = 'h'", "A = numpy.ones(1)\nclass F:\n  __repr__ = lambda _: 'F'\n"
        "  def __call__(self, x): return getattr(sys, 'k', 'f')\n"
        "numpy.set_printoptions(formatter={'float': F()})"),
    "a ufunc under another's name": case("numpy.round(2.7)", "numpy.round = numpy.floor"),
    "a function under another's name": case("numpy.mean([1, 2, 9])", "numpy.mean = numpy.median"),
    "a type's name": case("numpy.dtype('float')", "numpy.sctypeDict['float'] = numpy.float32"),
    "a patch that only NumPy calls": case(
        "numpy.sum([1])", "numpy._core.fromnumeric._wrapreduction = lambda *a, **k: 7"),
    "an error that raises": case(
        "f()", "numpy.seterr(over='raise')", "def f():\n  try: return numpy.float16(6e4) * 2\n"
        "  except FloatingPointError: return 0"),
    "a warning that raises": case(
        "f()", "warnings.simplefilter('error')",
        "def f():\n  try: return numpy.float16(1e6)\n  except Exception: return 0"),
    "the size of buffers": case(
        "(numpy.linspace(0, 1, 5000) ** 3).sum(dtype='f4')", "numpy.setbufsize(16)"),
    "an array's flags": case("A.flags.writeable", "sys.k = False",
        "A = numpy.ones(2); A.flags.writeable = getattr(sys, 'k', True)"),
    "an array's address": case("A.ctypes.data % 1", setup="A = numpy.ones(2)", forbids="ctypes"),
    "the array behind a view": case("A.base", setup="A = numpy.ones(2)[1:]", forbids="base"),
    "overlap": case("f(A, A)", setup="A, f = numpy.ones(2), numpy.shares_memory", forbids="shares"),
    "metadata": case("T.metadata", setup="T = numpy.dtype('u1', metadata={})", forbids="metadata"),
    "printing of an argument": case(
        "", "numpy.set_printoptions(legacy='1.25')",
        source="import numpy\nGIVEN = [numpy.float32(1)]\ndef value(x): return x"),
    "a polynomial": case("numpy.polynomial.Polynomial([1])", forbids="Polynomial"),
    "errors": case("numpy.geterr()", "numpy.seterr(all='ignore')"),
    "a file": case("numpy.fromfile('n.bin', 'int8')", SAVE(3), before=SAVE(2)),
    "global generator": case(
        "numpy.random.rand()", "numpy.random.seed(2)", before="numpy.random.seed(1)",
        forbids="numpy.random.rand"),
    "not yet imported": case("numpy.random.seed(1)", forbids="numpy.random.seed"),
    "made earlier": case("G.random()", setup="G = numpy.random.default_rng(0)", forbids="random"),
}  # fmt: skip


@needs("numpy")
def test_numpy(project):
    check(project, NUMPY, "numpy")


def ranked(read, setup="", **more):
    start = "torch.distributed.init_process_group('fake', rank={}, world_size={}, store=store)"
    store = "from torch.testing._internal.distributed.fake_pg import FakeStore; store = FakeStore()"
    change = f"torch.distributed.destroy_process_group(); {start.format(1, 4)}"
    setup = f"import torch.distributed as dist\n{setup}"
    return case(read, change, setup, f"{store}; {start.format(0, 2)}", **more)


DOUBLE = "torch.set_default_dtype(torch.double)"
SEEDS = ("torch.manual_seed(2)", "", "torch.manual_seed(1)")
WEIGHTS = "import safetensors.torch as s; s.save_file({{'k': torch.tensor({})}}, 'w.st')".format
OPENED = "from safetensors import safe_open\ndef f(p):\n  with safe_open(p, 'pt') as file:\n"
DEFINE = "sys.kept = torch._C._dispatch_library('DEF', 'lib', ''); sys.kept.define('op() -> ()')"
TORCH = {
    "arithmetic": case("torch.nn.functional.relu(torch.arange(3).float()).sum().item()"),
    "threads": case(
        "torch.linspace(0, 7, 300001).exp().sum().item()", "torch.set_num_threads(1)",
        before="torch.set_num_threads(2)"),
    "a dtype under another's name": case("str(torch.bfloat16)", "torch.bfloat16 = torch.float16"),
    "no gradients": case(
        "(torch.ones(1, requires_grad=True) * 2).requires_grad", "torch.set_grad_enabled(False)"),
    "inference mode": case(
        "torch.ones(1).is_inference()", "(sys.__dict__.setdefault('m', torch.inference_mode()))"
        ".__enter__()"),
    "fake tensors": case("str(torch.ones(1))", "torch._subclasses.FakeTensorMode().__enter__()"),
    "a random method by a computed name": case(
        "getattr(torch.empty(1), 'UNIFORM_'.lower())().item()", *SEEDS, forbids="random generator"),
    "SciPy's native reducers": case("torch.ones(2).sum().item()", setup="import scipy.fft"),
    "a test for an operator": case("hasattr(torch.ops.lib, 'op')", DEFINE, forbids="torch.ops.lib"),
    "an absent operator": case(
        "f()", DEFINE, "def f():\n  try: return str(torch.ops.lib.op)\n  except: return 0",
        forbids="torch.ops.lib.op"),
    "finfo": case("torch.finfo().bits", DOUBLE),
    "promotion": case("torch.result_type(1, 1.0)", DOUBLE),
    "default device": case("torch.ones(1).device", "torch.set_default_device('meta')"),
    "autocast": case("(torch.eye(1) @ torch.eye(1)).dtype", "torch.autocast('cpu').__enter__()"),
    "the dtype of a later autocast": case(
        "f()", "torch.set_autocast_dtype('cpu', torch.half)",
        "def f():\n  with torch.autocast('cpu'): return (torch.eye(1) @ torch.eye(1)).dtype"),
    "another library's last bits": case(
        "torch.nn.functional.gelu(torch.linspace(-3, 3, 999)).tolist()",
        "torch.backends.mkldnn.enabled = False"),
    "hooks on saved tensors": case(
        "f(torch.tensor([1 / 3], requires_grad=True))",
        "torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float())"
        ".__enter__()",
        "def f(x): return (x * x).backward() or x.grad.item()"),
    "a patched method": case("torch.ones(1).sum()", "torch.Tensor.sum = lambda self: 7"),
    "a patch that only torch calls": case(
        "torch.nn.functional.relu(torch.ones(1))", "torch.relu = lambda x: 7"),
    "an overridden operator": case(
        "torch.ones(1).sin()", "torch.library.impl('aten::sin', 'CPU', lambda x: x)"),
    "a mode": case(
        "torch.ones(1).sin()", "from torch.utils._python_dispatch import TorchDispatchMode as M\n"
        "class Twice(M):\n  __module__ = '__main__'\n"
        "  def __torch_dispatch__(s, f, _, a, k): return f(*a, **k) * 2\nTwice().__enter__()"),
    "a hook on all modules": case(
        "M()(1)", "torch.nn.modules.module.register_module_forward_hook(lambda *_: 7)",
        "class M(torch.nn.Module):\n  def forward(self, x): return x"),
    "a kind of tree": case(
        "tree_leaves({1})", "torch.utils._pytree._private_register_pytree_node("
        "set, lambda s: ([*s], None), lambda s, _: {*s})",
        "from torch.utils._pytree import tree_leaves"),
    "a patch of autograd": case(
        "f(torch.ones(1, requires_grad=True))",
        "torch.autograd._make_grads = lambda *_, **more: (torch.ones(1) * 3,)",
        "def f(x): return x.sin().backward() or x.grad"),
    "a type check": case("isinstance(2, torch.Tensor)"),
    "the old constructor": case("torch.Tensor([1]).dtype", DOUBLE, forbids="torch.Tensor"),
    "in a module not yet imported": case("", DOUBLE, source=LOCAL("import late", "late.get()")),
    "a dtype by its name": case("f('half')", setup="def f(n): return getattr(torch, n)"),
    "global generator": case("torch.rand(1)", *SEEDS, forbids="torch.rand"),
    "a random method": case("torch.empty(1).normal_()", *SEEDS, forbids="normal_"),
    "a random method by getattr": case(
        "getattr(torch.empty(1), 'uniform_')()", *SEEDS, forbids="uniform_"),
    "printing": case("str(torch.ones(1) / 3)", "torch.set_printoptions(precision=2)"),
    "how it saves": case(
        "torch.save(torch.ones(1), b := io.BytesIO()) or b.tell()",
        "import torch.utils.serialization.config as c; c.save.storage_alignment = 4096",
        "import io"),
    "dropout": case("torch.nn.functional.dropout(torch.ones(40))", *SEEDS, forbids="dropout"),
    "rank": ranked("dist.get_rank()"),
    "the world's rank": ranked("dist.group.WORLD.rank()"),
    "the world's size": ranked("dist.GroupMember.WORLD.size()"),
    "a group in a variable": ranked(
        "f(dist.group.WORLD)", "f = lambda g: g.rank()", forbids="group"),
    "a private way": ranked("dist.distributed_c10d._world.default_pg.rank()", forbids="_world"),
    "a collective": ranked("dist.barrier() or dist.get_rank()", forbids="barrier"),
    "a computed path for safetensors": case(
        "safe_open('W.ST'.lower(), 'pt').get_tensor('k')", WEIGHTS(3),
        "from safetensors import safe_open", WEIGHTS(2), forbids="safe_open"),
    "safetensors": case(
        "f('w.st')", WEIGHTS(3), OPENED + "    return file.get_tensor('k')", WEIGHTS(2)),
}  # fmt: skip


@needs("torch", "safetensors")
def test_torch(project):
    project.write("late.py", "import torch\ndef get(): return torch.finfo().bits")
    fake = "torch.testing._internal.distributed.fake_pg"
    check(project, TORCH, "torch", fake, "safetensors.torch")


ON_A_DEVICE = """
import kernelcache, probe, torch

@kernelcache.jit_cache
def asks():
    probe.compiled()
    return str(torch.empty(1).device.index)

@kernelcache.jit_cache
def does_not():
    probe.compiled()
    return str(torch.empty(1, device="cpu").shape)

for rank in (0, 0, 1):  # there may be no GPU, so these stand in for `set_device`
    torch.cuda._initialized, torch._C._cuda_getDevice = True, rank.__index__
    for function in (asks, does_not):
        function.cache_clear(), function()
        probe.report(function.cache_info().misses)
"""


@needs("torch")
def test_the_device_of_a_new_tensor_is_asked_again(project):
    project.write("main.py", ON_A_DEVICE)
    assert project.run().results == [1, 1, 0, 0, 1, 0]


TRACED = """
import numpy, random, sys
from host import *

@cute.jit
def kernel(x: cute.Tensor, draws: cutlass.Constexpr):
    if x.shape[0] > 0:  # the DSL makes a function of this branch
        if cutlass.const_expr(draws):
            x[0] = random.random()
        else:
            x[0] = float(sys.getrecursionlimit())

def value():
    cute.compile(kernel, vector(), {}, options=FFI)(x := numpy.zeros(1, "float32"))
    return x
"""


@needs("cutlass", "tvm_ffi")
def test_code_that_the_dsl_has_rewritten(project):
    project.write("host.py", f"import sys\nsys.modules.update(torch=None, jax=None)\n{HOST}")
    cases = {
        "question": limit("", source=TRACED.format(False)),
        "global generator": drawn("", source=TRACED.format(True)),
    }
    project.env["PYTHONPATH"] += f":{project.root}"
    check(project, cases, "host")


X64 = "jax.config.update('jax_enable_x64', True)"
JAX = {
    "promotion": case("jnp.result_type(float)", X64, "import jax.numpy as jnp"),
    "a setting": case("jax.config.jax_enable_x64", X64),
    "the default generator": case(
        "jax.random.normal(jax.random.key(0)).item()",
        "jax.config.update('jax_default_prng_impl', 'rbg')",
    ),
    "devices": case("jax.device_count()", "jax.config.update('jax_num_cpu_devices', 2)"),
    "a rule of its compiler": case(
        "jax.numpy.sin(1.0).item()",
        "from jax.interpreters import mlir\n"
        "mlir.register_lowering(jax.lax.sin_p, lambda _, x, **more: [x], platform='cpu')",
    ),
    "a primitive": case(
        "jax.lax.neg(jax.numpy.ones(())).item()", "jax.lax.neg_p.def_impl(lambda x: x)"
    ),
    "a patch of its compiler": case(
        "jax.lax.neg(jax.numpy.ones(())).item()",
        "jax._src.dispatch.xla_primitive_callable = lambda *_, **more: lambda x: x",
    ),
    "an unlisted call": case("len(jax.live_arrays())", forbids="jax.live_arrays"),
    "the fields of a registered dataclass": case(
        "len(jax.tree.leaves(P))",
        "sys.k = 1",
        before="sys.k = 2",
        setup="@dataclasses.dataclass\nclass C: a: int; b: int\nP = C(1, 2)\n"
        "jax.tree_util.register_dataclass(C, ['a', 'b'][:sys.k], ['a', 'b'][sys.k:])",
    ),
    "another package's ufunc": case(
        "F(1)", setup="from scipy.special import gammaln as F", forbids="the ufunc gammaln"
    ),
}


@needs("tvm_ffi")
def test_the_registry_of_a_compilers_runtime_is_not_pure(project):
    main = """
        import sys
        sys.modules["torch"] = None
        import kernelcache, probe, tvm_ffi
        tvm_ffi.register_global_func("tile", lambda: sys.argv[1])
        asked = kernelcache.jit_cache(lambda: str(tvm_ffi.get_global_func("tile")()))
        def plain(): return str(tvm_ffi.Shape([tvm_ffi.dtype("float16").bits])[0])
        plain = kernelcache.jit_cache(plain)
        probe.report([asked(), plain(), plain.cache_info().misses])
    """
    project.write("main.py", main)
    assert [project.run("main.py", n).result for n in "23"] == [["2", "16", 1], ["3", "16", 0]]


@needs("jax")
def test_jax(project):
    check(project, JAX, "jax")


WALK = """
import importlib, inspect, probe, sys
from kernelcache._inputs.python import known
from kernelcache._inputs.python.known import names

def may_take_nothing(function):
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # native code that does not say
        pass
    return True

found = {}
for name in sys.argv[1:]:
    module = importlib.import_module(name)
    # As a later release may add it.
    exec("def get_new_state(): raise SystemExit('called')", vars(module))
    for word, value in list(vars(module).items()):
        if word[0] != "_" and callable(value) and may_take_nothing(value):
            verdict = known.of(value, f"{name}.{word}")
            found[f"{name}.{word}"] = verdict and verdict.sort.name

torch, random = sys.modules["torch"], []
for word in set(dir(torch.Tensor)) - names.RANDOM_METHODS:
    packet = getattr(torch.ops.aten, word, None) if word[0] != "_" else None
    for overload in getattr(packet, "overloads", list)():
        random += [word] * (torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags)
probe.report([found, random])
"""
# All the pure functions that may need no argument, in the modules where most are not pure.
PURE = {
    "os": "error fork getpid getppid listdir pipe posix_spawn posix_spawnp register_at_fork "
    "scandir stat_result utime wait",
    "sys": "audit exit getdefaultencoding",
    "torch.distributed": "is_available",
}


@needs("torch", "jax")
def test_each_public_function_is_pure_or_a_question_or_forbids(project):
    modules = ("os", "sys", "torch", "torch.distributed", "numpy", "jax")
    found, unlisted_random_methods = project.run("-c", WALK, *modules).result
    assert len(found) > 1000
    assert [name for name, sort in found.items() if sort is None] == []
    assert [found[f"{module}.get_new_state"] for module in modules] == ["UNKNOWN"] * len(modules)
    assert unlisted_random_methods == []
    pure = [name.rpartition(".") for name, sort in found.items() if sort == "PURE"]
    for module, listed in PURE.items():
        words = {word for home, _, word in pure if home == module and word.islower()}
        assert words <= set(listed.split())
    # A name that speaks of a state is never taken to be pure.
    of_state = re.compile(r"(get_|set_|are_|manual_|seed|rand)\w*|\w+_enabled")
    assert [word for *_, word in pure if of_state.fullmatch(word)] == ["get_device"]  # a tensor's


# The state that a pure library changes by itself, and that is an input. Any other that it changes
# is a cache or the like, and would cost needless compiles unless `known.state` lists it.
CHANGED_INPUTS = """
    copyreg._extension_registry copyreg._inverted_registry copyreg.dispatch_table _colorize._theme
    email.charset.ALIASES email.charset.CHARSETS email.charset.CODEC_MAP encodings._aliases
    gettext._current_domain gettext._localecodesets gettext._localedirs shutil._ARCHIVE_FORMATS
    shutil._UNPACK_FORMATS numpy.lib._iotools.StringConverter._mapper numpy.ma.core.ufunc_domain
    torch.nn.modules.module._global_* torch.serialization._package_registry torch.utils._pytree.*
    torch.utils.backend_registration._privateuse1_backend_name torch.utils.cpp_extension.COMMON_*
    torch.jit._script.ScriptModule.* jax._src.dtypes.* jax._src.random.prng.prngs
    jax._src.tree_util._registry
"""
SETTERS = {
    "its table is an input": "copyreg.add_extension shutil.*register_* *.register_pytree_* "
    "*tree*.register_dataclass *tree*.register_static *tree.register_constant *dtypes.register_*",
    "its table is native, and is looked up": "codecs.*register* csv.*register_dialect",
    "it changes what is written to a log": "logging.*",
    "a mode has its value": "jax.numpy.set_printoptions",
    "it only looks like one": "builtins.set *.add *.add_p *.set_module",
}


@pytest.mark.parametrize(
    "packages", ["", pytest.param("numpy jinja2 markupsafe torch jax", marks=pytest.mark.slow)]
)
def test_the_state_of_each_pure_library_is_an_input_or_has_been_reviewed(project, packages):
    def unlisted(found, patterns):
        return [one for one in found if not any(fnmatch(one, p) for p in patterns.split())]

    program = (TESTS / "programs/library_state.py", *packages.split())
    first, second = (project.run(*program, env={"PYTHONHASHSEED": n}).result for n in "12")
    assert len(first["texts"]) > 500
    assert first["texts"] == second["texts"]
    assert unlisted(first["changed"], CHANGED_INPUTS) == []
    assert unlisted(first["setters"], " ".join(SETTERS.values())) == []


LATE_IMPORT = """
import kernelcache, probe, sys
TEXT = "{{ dict(b=1, a=n)|tojson }}"

@kernelcache.jit_cache
def build(n):
    import jinja2, urllib.parse
    probe.compiled()
    return jinja2.Environment().from_string(TEXT).render(n=urllib.parse.quote(n))

probe.report([build("1"), build("2")])
if sys.argv[1]:
    import jinja2
    jinja2.defaults.DEFAULT_POLICIES["json.dumps_kwargs"] = {}
probe.report(build("3"))
"""


@needs("jinja2")
def test_the_tables_of_a_library_that_a_call_imports_count_once_they_change(project):
    project.write("main.py", LATE_IMPORT)
    assert project.run("main.py", "change").results[1] == '{"b": 1, "a": "3"}'
    unchanged = project.run("main.py", "")
    assert (unchanged.results[1], unchanged.compiles) == ('{"a": "3", "b": 1}', 1)
