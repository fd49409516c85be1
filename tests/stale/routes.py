"""The parts that programs are made of. In each, `$` stands for what it holds."""

from typing import NamedTuple


class Route(NamedTuple):
    """`setup` runs on import, `read` gives the value back, and `change` stores another."""

    setup: str
    read: str
    change: str = ""
    # Other modules, by their paths in the route's package. `~` stands for that package.
    files: tuple[tuple[str, str], ...] = ()


def _routes(table):
    return {name: Route(*parts) for name, parts in table.items()}


_OBJECT = "class C: pass\no = C()\n"
_CLASS = "class C: k = [$]\n"
_SLOTS = "class C: __slots__ = ('k', 'j')\no = C()\n"
_FIELD = "def field(x): return x.k\n"
_SCALED = """\
class Field:
    def __get__(self, o, owner): return 0 if o is None else self.k
    def __set__(self, o, value): vars(o)['k'] = value
field = Field(); field.k = $
class C: k = field
o = C(); o.k = 0"""

# These hold anything: a number, or the function of the layer below.
HOLDERS = _routes({
    "global": ("N = $", "N", "N = $"),
    "globals()": ("N = $", "globals()['n'.upper()]", "N = $"),
    "eval": ("N = $", "eval('N')", "N = $"),
    "__globals__": ("N = $\ndef f(): pass", "f.__globals__['N']", "N = $"),
    "class body": ("N = $\ndef f():\n  class C: k = [N]\n  return C", "f().k[0]", "N = $"),
    "comprehension": ("N = $", "[N for _ in 'x'][0]", "N = $"),
    "generator": ("N = $\ndef f(): yield N", "next(f())", "N = $"),
    "default": ("def f(k=$): return k", "f()", "f.__defaults__ = ($,)"),
    "keyword default": ("def f(*, k=$): return k", "f()", "f.__kwdefaults__['k'] = $"),
    "closure": ("f = (lambda k: lambda: k)($)", "f()", "f.__closure__[0].cell_contents = $"),
    "nonlocal": (
        "def make(k):\n  def put(new):\n    nonlocal k\n    k = new\n  return (lambda: k), put\n"
        "f, put = make($)", "f()", "put($)"),
    "decorator": (
        "def wrap(k): return lambda f: functools.wraps(f)(lambda: f(k))\n"
        "@wrap($)\ndef f(k): return k", "f()", "f = wrap($)(f.__wrapped__)"),
    "function attribute": ("def f(): pass\nf.k = $", "f.k", "f.k = $"),
    "annotation": ("def f(x: $): pass", "f.__annotations__['x']", "f.__annotations__ = {'x': $}"),
    "signature": (
        "def f(x=$): pass", "inspect.signature(f).parameters['x'].default",
        "f.__defaults__ = ($,)"),
    "stated signature": (
        "def f(): pass\nf.__signature__ = inspect.Signature(return_annotation=$)",
        "inspect.signature(f).return_annotation"),
    "Annotated": (
        "class C: x: typing.Annotated[int, $]",
        "typing.get_type_hints(C, include_extras=True)['x'].__metadata__[0]"),
    "TypeVar": (
        _CLASS + "T = typing.TypeVar('T', bound=C)", "getattr(T, '__bound__').k[0]", "C.k = [$]"),
    "generic base": (
        _CLASS + "class B(typing.Generic[typing.TypeVar('T')]): pass\nclass D(B[C]): pass",
        "typing.get_args(D.__orig_bases__[0])[0].k[0]", "C.k = [$]"),
    "class attribute": (_CLASS, "C().k[0]", "C.k = [$]"),
    "inherited": (_CLASS + "class D(C): pass", "D.k[0]", "D.k = [$]"),
    "super": (
        _CLASS + "class D(C):\n  def f(self): return super().k[0]", "D().f()", "C.k[0] = $"),
    "bases": (
        _CLASS + "class D(C): pass", "D.k[0]", "D.__bases__ = (type('C', (), {'k': [$]}),)"),
    "metaclass": ("class M(type): k = [$]\nclass C(metaclass=M): pass", "C.k[0]", "M.k = [$]"),
    "class keyword": (
        "class B:\n  def __init_subclass__(cls, k): cls.k = [k]\nclass C(B, k=$): pass", "C.k[0]"),
    "subclass list": (
        "class B: pass\nclass C(B): k = [$]", "B.__subclasses__()[-1].k[0]",
        "class D(B): k = [$]"),
    "classmethod": (_CLASS + "C.f = classmethod(lambda cls: cls.k[0])", "C.f()", "C.k = [$]"),
    "partialmethod": (
        "class C:\n  def f(self, k): return k\n  f = functools.partialmethod(f, $)", "C().f()",
        "C.f = functools.partialmethod(vars(C)['f'].func, $)"),
    "instance": (_OBJECT + "o.k = $", "o.k", "o.k = $"),
    "instance passed on": (_OBJECT + _FIELD + "o.k = $", "field(o)", "o.k = $"),
    "instance's new dict": (_OBJECT + "o.k = $", "o.k", "o.__dict__ = {'k': $}"),
    "passed on with a new dict": (
        _OBJECT + _FIELD + "o.k = $", "field(o)", "o.__dict__ = {'k': $}"),
    "property added later": (_OBJECT + "o.k = $", "o.k", "C.k = property(lambda o: $)"),
    "instance's new class": (
        _OBJECT + "o.k = $", "o.k", "o.__class__ = type('D', (), {'k': property(lambda o: $)})"),
    "instance named like its class": (
        "class C: k = 0\nKind, C = C, C()\nC.k = $", "Kind and C.k", "C.k = $"),
    "slots": (_SLOTS + "o.k = $", "o.k", "o.k = $"),
    "slot set later": (_SLOTS + "o.k = $", "getattr(o, 'j', o.k)", "o.j = $"),
    "property": ("class C: k = property(lambda o: o.j)\no = C(); o.j = $", "o.k", "o.j = $"),
    "cached_property": (
        "class C:\n  @functools.cached_property\n  def k(self): return S[0]\n"
        "S = [$]; o = C(); o.k; S[0] = 0", "o.k", "o.k = $"),
    "descriptor": (_SCALED, "o.k", "field.k = $"),
    "__getattr__": (
        "class C:\n  def __getattr__(self, name):\n    if name == 'k': return T[name]\n"
        "    raise AttributeError(name)\no = C(); T = {'k': $}", "o.k", "T['k'] = $"),
    "__getattribute__": (
        "class C:\n  def __getattribute__(self, name):\n"
        "    return T.get(name) or object.__getattribute__(self, name)\n"
        "T = {'k': $}; o = C(); o.k = 0", "o.k", "T['k'] = $"),
    "callable": ("class C:\n  def __call__(s): return s.k\no = C(); o.k = $", "o()", "o.k = $"),
    "bound method": (
        "class C:\n  def f(s): return s.k\no = C(); o.k = $; f = o.f", "f()", "o.k = $"),
    "bound builtin": ("T = {'k': $}; f = T.get", "f('k')", "T['k'] = $"),
    "partial": ("f = functools.partial(dict, k=$)", "f()['k']", "f.keywords['k'] = $"),
    "attribute of a partial": ("f = functools.partial(int); f.k = $", "f.k", "f.k = $"),
    "attribute of a memo": ("f = functools.cache(lambda: 0); f.k = $", "f.k", "f.k = $"),
    "attribute of a static method": ("f = staticmethod(int); f.k = $", "f.k", "f.k = $"),
    "attribute of a dispatcher": (
        "f = functools.singledispatch(lambda x: 0); f.k = $", "f.k", "f.k = $"),
    "itemgetter": ("f = operator.methodcaller('get', 0, $)", "f({})"),
    "containers": ("T = {'a': [({$},)]}", "[*T['a'][0][0]][0]", "T['a'][0] = ({$},)"),
    "dict key": ("T = {$: 0}", "[*T][0]", "T.clear(); T[$] = 0"),
    "registry": (
        "T = []\ndef register(f): T.append(f)\nregister($)", "T[-1]", "register($)"),
    "deque": ("T = collections.deque([$])", "T[0]", "T.appendleft($)"),
    "defaultdict": (
        "T = collections.defaultdict((lambda k: lambda: k)($))", "T.copy()[0]",
        "T.default_factory = lambda: $"),
    "ChainMap": ("T = collections.ChainMap({}, {'k': $})", "T['k']", "T['k'] = $"),
    "read-only view": ("D = {'k': $}; T = types.MappingProxyType(D)", "T['k']", "D['k'] = $"),
    "attribute dict": (
        "class C(dict): pass\no = C(k=$); o.__dict__ = o", "o.k", "o['k'] = $"),
    "list subclass": ("class C(list): pass\no = C(); o.k = $", "o.k", "o.k = $"),
    "int subclass": ("class C(int): pass\no = C(); o.k = $", "o.k", "o.k = $"),
    "exception": ("o = ValueError(); o.k = $", "vars(o)['k']", "o.k = $"),
    "array subclass": (
        "class C(numpy.ndarray): pass\no = numpy.zeros(1).view(C); o.k = $", "vars(o)['k']",
        "o.k = $"),
    "namespace": ("o = types.SimpleNamespace(a=argparse.Namespace(k=$))", "o.a.k", "o.a.k = $"),
    "dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass C: k: object\no = C($)",
        "dataclasses.replace(o).k", "object.__setattr__(o, 'k', $)"),
    "default factory": (
        "N = $\n@dataclasses.dataclass\n"
        "class C: k: object = dataclasses.field(default_factory=lambda: N)", "C().k", "N = $"),
    "field metadata": (
        "@dataclasses.dataclass\nclass C: k: int = dataclasses.field(metadata={'k': $})",
        "dataclasses.fields(C)[0].metadata['k']"),
    "NamedTuple": (
        "class P(typing.NamedTuple): k: object = ($,)", "P().k[0]",
        "P.__new__.__defaults__ = (($,),)"),
    "enum": ("class E(enum.Enum): K = ($,)", "E.K.value[0]"),
    "enum attribute": ("class E(enum.Enum): K = 1\nE.K.k = $", "E(1).k", "E.K.k = $"),
    "memo": (
        "S = [$]; f = functools.cache(lambda: S[0]); f(); S[0] = 0", "f()",
        "S[0] = $; f.cache_clear(); f(); S[0] = 0"),
    "bounded memo": (
        "S = [$]; f = functools.lru_cache(2)(lambda x: S[0]); f(1); S[0] = 0", "f(1)",
        "S[0] = $; f.cache_clear(); f(1); S[0] = 0"),
    "empty memo": ("N = $; f = functools.cache(lambda: N)", "f()", "N = $; f.cache_clear()"),
    "singledispatch": (
        "f = functools.singledispatch(lambda x: 0); N = $; f.register(int, lambda x: N)",
        "f(True)", "f.register(bool, lambda x: $)"),
    "singledispatchmethod": (
        "N = $\nclass C:\n  f = functools.singledispatchmethod(lambda s, x: 0)\n"
        "  f.register(int, lambda s, x: N)", "C().f(1)", "N = $"),
    "contextmanager": (
        "N = $\n@contextlib.contextmanager\ndef c(): yield N\n"
        "def f():\n  with c() as k: return k", "f()", "N = $"),
    "ContextVar": ("V = contextvars.ContextVar('v', default=$)", "V.get()", "V.set($)"),
    "thread-local": ("L = threading.local(); L.k = $", "L.k", "L.k = $"),
    "attribute of a logger": (
        _FIELD + "L = logging.Logger('log'); L.k = $", "field(L)", "L.k = $"),
    "weak reference": (_OBJECT + "o.k = $; R = weakref.ref(o)", "R().k", "o.k = $"),
    "weak set": (
        _OBJECT + "o.k = $; W = weakref.WeakSet([o])", "[*W][-1].k",
        "o = C(); o.k = $; W.clear(); W.add(o)"),
    "weak keys": (_OBJECT + "W = weakref.WeakKeyDictionary({o: $})", "W[o]", "W[o] = $"),
    "deepcopy": (_OBJECT + "o.k = $", "copy.deepcopy(o).k", "o.k = $"),
    "copyreg": (
        _OBJECT + "N = $; copyreg.pickle(C, lambda o: (list, ([N],)))", "copy.copy(o)[0]", "N = $"),
    "exec": ("ns = {'K': $}; exec('f = lambda: K', ns); f = ns['f']", "f()", "ns['K'] = $"),
    "own builtins": (
        "T = {'K': $}; f = eval('lambda: K', {'__builtins__': T})", "f()", "T['K'] = $"),
    "builtins": ("builtins.K_~ = $", "K_~", "K_~ = $"),
    "set on a standard module": ("math.k_~ = $", "math.k_~", "math.k_~ = $"),
    "flag on sys": ("sys.k_~ = $", "getattr(sys, 'k_~', 0)", "sys.k_~ = $"),
    "flag on sys, imported late": (
        "sys.k_~ = $\ndef f():\n  import sys\n  return sys.k_~", "f()", "sys.k_~ = $"),
    "module __getattr__": (
        "m = types.ModuleType('m'); N = $; m.__getattr__ = lambda name: N", "m.k", "m.k = $"),
    "module class": (
        "m = types.ModuleType('m'); m.k = $", "m.k",
        "m.__class__ = type('M', (types.ModuleType,), {'k': property(lambda m: $)})"),
})  # fmt: skip

_CHOICE = "[{}, {}][$ - 2]".format
_ENV = "os.environ['K_~'] = str($)"

# These hold 2 or 3 in some other form than a number.
ENCODERS = _routes({
    "int or float": (f"N = {_CHOICE(1, 1.0)}", "2 + (type(N) is float)", "N = 1 / ($ - 2 or 1)"),
    "int or bool": (
        f"N = ({_CHOICE(1, True)},)", "2 + (N[0] is True)", "N = (N[0] is not True or 1,)"),
    "sign of zero": (f"N = {_CHOICE(0.0, -0.0)}", "math.copysign(1, N)", "N = -N"),
    "list or tuple": (f"N = {_CHOICE([], ())}", "2 + (N == ())"),
    "dict order": ("T = dict.fromkeys([$, 5 - $])", "[*T][0]", "k = [*T][0]; T[k] = T.pop(k)"),
    "ordered subclass": (
        "class C(collections.OrderedDict): pass\nT = C.fromkeys([2, 3]); T.move_to_end($)",
        "[*T][0]", "T.move_to_end([*T][0])"),
    "set order": ("T = set([8 * $, 8 * (5 - $)])", "[*T][0]"),
    "order of a set of floats": ("T = set([8.0 * $, 8.0 * (5 - $)])", "[*T][0]"),
    "array's flag": ("A = numpy.zeros(1); A.flags.writeable = $ == 3", "2 + A.flags.writeable"),
    "attribute order": (
        "o = types.SimpleNamespace(**{f'k{k}': k for k in ($, 5 - $)})", "[*vars(o).values()][0]"),
    "aliased list": (
        f"A = [0]; B = {_CHOICE('A', [0])}", "2 + (A is B)", "B = [0] if B is A else A"),
    "aliased array": (f"A = numpy.zeros(1); B = {_CHOICE('A', 'A.copy()')}", "2 + (A is B)"),
    "sentinel": (f"A, B = object(), object(); M = {_CHOICE('A', 'B')}", "2 + (M is A)"),
    "choice of function": (f"f = {_CHOICE('lambda: 2', 'lambda: 3')}", "f()"),
    "choice of builtin": (
        f"f = {_CHOICE('min', 'max')}", "f(2, 3)", "f = min if f is max else max"),
    "choice of module": (
        f"import cmath, math\nm = {_CHOICE('math', 'cmath')}", "2 + (type(m.sqrt(1)) is float)"),
    "choice of dtype": (
        f"import cutlass\nT = {_CHOICE('cutlass.Float16', 'cutlass.Float32')}", "T.width"),
    "standard function planted": (f"math.f_~ = {_CHOICE('min', 'max')}", "math.f_~(2, 3)"),
    "swapped methods": (
        "class C:\n  def a(s): return 2\n  def b(s): return 3\nif $ == 3: C.a, C.b = C.b, C.a",
        "C().a()", "C.a, C.b = C.b, C.a"),
    "kind of method": (
        "class C:\n  def f(*args): return len(args)\nif $ == 3: C.f = staticmethod(C.f)",
        "C().f()"),
    "swapped code": ("def f(): return 2\nif $ == 3: f.__code__ = (lambda: 3).__code__", "f()",
        "f.__code__ = (lambda: 4).__code__"),
    "function name": ("def f(): pass\nf.__name__ = str($)", "int(f.__name__)", "f.__name__ = '4'"),
    "class name": ("class C: pass\nC.__name__ = str($)", "int(C.__name__)", "C.__name__ = '4'"),
    "docstring": ("def f(): pass\nf.__doc__ = str($)", "int(f.__doc__)", "f.__doc__ = '4'"),
    "virtual subclass": (
        "class B(abc.ABC): pass\nif $ == 3: B.register(int)", "2 + isinstance(1, B)",
        "B.register(int)"),
    "counter": ("n = $\ndef bump():\n  global n\n  n += 1", "bump and n", "bump()"),
    "flag": ("class F(enum.IntFlag): A = 1; B = 2\nN = F($)", "int(N)", "N ^= F.A"),
    "event": ("E = threading.Event()\nif $ == 3: E.set()", "2 + E.is_set()", "E.set()"),
    "log level": (
        "L = logging.getLogger('~'); L.setLevel(10 + 10 * $)", "2 + L.isEnabledFor(30)",
        "L.setLevel(70 - L.level)"),
    "debug level": (
        "logging.getLogger('~').setLevel(10 * $ - 10)",
        "2 + logging.getLogger('~').isEnabledFor(10)"),
    "deque's limit": ("T = collections.deque(maxlen=$)", "T.maxlen"),
    "bytearray": ("T = bytearray([$])", "T[0]", "T[0] = $"),
    "array.array": ("T = array.array('i', [$])", "T[0]", "T[0] = $"),
    "array": ("A = numpy.full(4, $)", "A[3]", "A[3] = $"),
    "array's layout": ("A = numpy.zeros((2, 2), order='CF'[$ - 2])", "A.strides[0]"),
    "numpy scalar": ("N = numpy.int8($)", "N", "N = numpy.int8($)"),
    "ctypes": ("N = ctypes.c_int($)", "N.value", "N.value = $"),
    "fraction": ("N = fractions.Fraction($) * int(decimal.Decimal(1))", "N.numerator"),
    "pattern": ("R = re.compile('a' * $)", "len(R.pattern)"),
    "path": ("P = pathlib.Path('a' * $)", "len(P.name)"),
    "slice": ("S = slice(range($).stop)", "S.stop"),
    "text buffer": ("B = io.StringIO('a' * $)", "len(B.getvalue())", "B.write('aaaa')"),
    "queue": ("Q = queue.Queue(); Q.put($)", "Q.queue[-1]", "Q.put($)"),
    "dead reference": (
        _OBJECT + "R = weakref.ref(o)\nif $ == 3: del o", "2 + (R() is None)"),
    "DSL number": ("import cutlass\nN = cutlass.Int32($)", "N.value", "N = cutlass.Int32($)"),
    "DSL struct": (
        "import cutlass, cutlass.cute as cute\n"
        "@cute.struct\nclass S: a: cute.struct.MemRange[cutlass.Int32, $]", "S.size_in_bytes()"),
    "variable": (_ENV, "int(os.environ['K_~'])", _ENV),
    "variable named by a global": (_ENV + "; N = 'K_~'", "int(os.getenv(N))", _ENV),
    "variable that is set": (f"if $ == 3: {_ENV}", "2 + ('K_~' in os.environ)", _ENV),
    "object named like its module": (
        "from .parts import config, other\nimport ~.parts as parts", "parts.config.N + other()",
        "", (
            ("parts/__init__.py", "from .config import config, other"),
            ("parts/config.py",
             "import types\nN = $\nconfig = types.SimpleNamespace(N=0)\ndef other(): return N"),
        )),
})  # fmt: skip

_WRITE = "open('~.txt', 'w').write(str($))"
_C = ("k.c", '#include "../~.txt"')


def _observed(read, setup="", *files):
    return setup, f"int({read})", _WRITE, files


# These read the number during the call, most of them from the strand's file.
OBSERVED = _routes({
    "computed variable": (_ENV, "int(os.environ['k_'.upper() + '~'])", _ENV),
    "expanded variable": (_ENV, "int(os.path.expandvars(chr(36) + 'K_' + '~'[:]))", _ENV),
    "variable in generated code": (
        _ENV + "\nf = eval('lambda: os.environ[\"k_\".upper() + \"~\"]', {'os': os})", "int(f())",
        _ENV),
    "open": _observed("open('~.txt').read()"),
    "path beside a module": _observed(
        "(P.parent.parent / '~.txt').read_bytes()", "P = pathlib.Path(__file__)"),
    "json": _observed("json.load(open(os.path.abspath('~.txt')))"),
    "eval of a file": _observed("eval(open('~.txt').read(), {})"),
    # Not edited between calls: a hit leaves the memo empty, so only a cached run sees the edit.
    "memoised read": ("f = functools.cache(lambda: open('~.txt').read())", "int(f())"),
    "read on a pool": _observed(
        "pool.submit(pathlib.Path('~.txt').read_text).result()",
        "import concurrent.futures as futures\npool = futures.ThreadPoolExecutor(1)"),
    "copied file": _observed("open(shutil.copy('~.txt', '~.copy')).read()"),
    "file that may exist": (
        "pathlib.Path('~.flag').touch() if $ == 3 else pathlib.Path('~.flag').unlink(True)",
        "2 + os.path.exists('~.flag')", "pathlib.Path('~.flag').touch()"),
    "listing": (
        "shutil.rmtree('~.d', True); os.mkdir('~.d')\n"
        "for n in range($): os.mkdir(f'~.d/{n}')", "len(os.listdir('~.d'))", "os.mkdir('~.d/x')"),
    "named file": _observed("subprocess.check_output(['cat', '~.txt'])"),
    "shell": _observed("subprocess.check_output('head -c1 ~/../~.txt', shell=True)"),
    "script": _observed(
        "subprocess.check_output(['sh', '~/tool'], env={**os.environ})", "",
        ("tool", "cat <~.txt")),
    "header": _observed("subprocess.check_output(['gcc', '-E', '-P', '~/k.c'])", "", _C),
    "Python child": _observed(
        "subprocess.check_output([sys.executable, '~/gen.py'])", "",
        ("gen.py", "print(open('~.txt').read())")),
})  # fmt: skip


def _asked(tell, read, setup=""):
    return f"{setup}\n{tell}", read, tell


# These tell the number to the interpreter or a library, and ask for it during the call.
ASKED = _routes({
    "recursion limit": _asked("sys.setrecursionlimit(5000 + $)", "sys.getrecursionlimit() - 5000"),
    "question by its own name": _asked(
        "sys.setrecursionlimit(5000 + $)", "f() - 5000", "from sys import getrecursionlimit as f"),
    "question in a table": _asked(
        "sys.setrecursionlimit(5000 + $)", "T[0]() - 5000", "T = [sys.getrecursionlimit]"),
    "question of a module in a variable": _asked(
        "sys.setrecursionlimit(5000 + $)", "(lambda m: m.getrecursionlimit())(sys) - 5000"),
    "question by getattr": _asked(
        "sys.setrecursionlimit(5000 + $)", "getattr(sys, N)() - 5000", "N = 'getrecursionlimit'"),
    "time zone": _asked("os.environ['TZ'] = 'ABC-%d' % $; time.tzset()", "time.localtime(0)[3]"),
    "decimal context": _asked("decimal.getcontext().prec = $", "len(str(decimal.Decimal(1) / 3))"),
    "temporary folder": _asked(
        "tempfile.tempdir = '/tmp' + '/.' * $", "len(tempfile.gettempdir())"),
    "printing of arrays": _asked(
        "numpy.set_printoptions(precision=$)", "len(str(A))", "A = numpy.ones(1) / 3"),
    "NumPy's buffer": _asked("numpy.setbufsize(1024 * $)", "numpy.getbufsize()"),
    "quiet log level": _asked(
        "logging.getLogger('~.q').setLevel(30 + $)", "logging.getLogger('~.q').level"),
    "generator of its own": ("N = $", "random.Random(N).randrange(999)", "N = $"),
    "NumPy's generator of its own": (
        "N = $", "int(numpy.random.default_rng(N).integers(999))", "N = $"),
    "doubtful line that does not run": (
        "N = $\ndef f():\n  if N > 99:\n    return random.random()\n  return N", "f()", "N = $"),
    "constant of a library's class": _asked(
        "json.JSONEncoder.key_separator = ':' + ' ' * $", "len(json.dumps({1: 1}))"),
    "patch that only a library calls": _asked(
        "shlex.quote = lambda word: word * $", "len(shlex.join('a'))"),
    "table of a library": _asked("html.entities.html5['k_~;'] = str($)",
        "int(html.unescape('&k_~;'))", "import html.entities"),
    "object of a library": _asked("reprlib.aRepr.maxlist = $", "len(reprlib.repr([0] * 9))"),
    "equal argument of a memo": (
        "f = functools.cache(lambda x, y: 2 + (type(x) is float)); N = [1, 1.0][$ - 2]",
        "f(N, 0)"),
    "file read by NumPy": _observed("numpy.fromfile('~.txt', 'int8')[0]"),
})  # fmt: skip

# With these there can be no shortcut, which hides every other route. So they are dealt seldom.
HIDDEN = _routes({
    "frame": ("N = $", "sys._getframe().f_globals['N']", "N = $"),
    "getmodule": ("N = $\nclass C: pass", "inspect.getmodule(C).N", "N = $"),
    "ufunc": ("f = numpy.frompyfunc((lambda k: lambda x: k)($), 1, 1)", "f(0)"),
    "pickled class": (_CLASS + "B = pickle.dumps(C())", "pickle.loads(B).k[0]", "C.k = [$]"),
    "global generator": _asked("random.seed($)", "random.getstate()[1][1] % 999"),
    "NumPy's global generator": _asked(
        "numpy.random.seed($)", "int(numpy.random.get_state()[1][0])"),
    "collector's threshold": _asked("gc.set_threshold(700 + $)", "gc.get_threshold()[0]"),
    "name of the thread": _asked(
        "threading.main_thread().name = str($)", "int(threading.main_thread().name)"),
    "switch interval": _asked("sys.setswitchinterval($)", "round(sys.getswitchinterval())"),
    "limit of a field": _asked("csv.field_size_limit(1000 + $)", "csv.field_size_limit()"),
    "database": _asked(
        "sqlite3.connect('~.db').execute('pragma user_version = %d' % $)",
        "sqlite3.connect('~.db').execute('pragma user_version').fetchone()[0]"),
    "list that it adds to": ("N, L = $, []", "L.append(0) or N + len(L)", "N = $"),
    "the C library": _asked(
        "os.putenv('C_~', str($))", "ctypes.CDLL(None).getenv(b'C_~') and ask()",
        "def ask():\n  f = ctypes.CDLL(None).getenv; f.restype = ctypes.c_char_p\n"
        "  return int(f(b'C_~'))"),
})  # fmt: skip

# A memory hit does not follow these. It follows a question only if the scan was not refused.
UNSEEN_IN_MEMORY = {
    *HIDDEN, *ASKED, "set on a standard module", "flag on sys", "flag on sys, imported late",
    "builtins", "memo", "bounded memo", "weak reference", "function name",
    "class name",
}  # fmt: skip

_LOCAL = "def below():\n  {}\n  return {}".format

# How a module gets `below`, the function `get` of the module `$`.
IMPORTS = {
    "from": "from $ import get as below",
    "star": "from $ import *\nbelow = get",
    "relative": "from .% import get as below",
    "relative module": "from . import %\ndef below(): return %.get()",
    "dotted": "import $\ndef below(): return $.get()",
    "renamed": "import $ as other\ndef below(): return other.get()",
    "module as a value": "import $ as m\ndef below(m=m): return getattr(m, 'GET'.lower())()",
    "module's dict": "import $ as other\ndef below(): return vars(other)['get']()",
    "jit": "import cutlass.cute as cute\nimport $ as it\n@cute.jit\ndef below(): return it.get()",
}
# These import when they are called.
LOCAL_IMPORTS = {
    "local from": _LOCAL("from $ import get", "get()"),
    "local dotted": _LOCAL("import $", "$.get()"),
    "local relative": _LOCAL("from . import %", "(lambda: %.get())()"),
    "local, optional": _LOCAL("try: import $ as m\n  except ImportError: return 0", "m.get()"),
    "local, by a sibling": _LOCAL("from ~ import through_%", "through_%.get()"),
    "local, then eval": _LOCAL("import $ as m", "eval('m.get()')"),
}
HIDDEN_IMPORTS = {
    "import_module": _LOCAL("pass", "importlib.import_module('$').get()"),
    "resolve_name": _LOCAL("pass", "pkgutil.resolve_name('$:get')()"),
    "import in exec": _LOCAL("ns = {}; exec('from $ import get', ns)", "ns['get']()"),
    "sys.modules": "import $\n" + _LOCAL("pass", "sys.modules['$'].get()"),
    "local sys.modules": "import $\n" + _LOCAL("import sys", "sys.modules['$'].get()"),
}

# Where the innermost layer gets its number. `%` is that number.
SOURCES = {
    "literal": "%",
    "settings module": "settings.~",
    "variable on import": "int(os.environ['SET_~'])",
    "file on import": "int(open('~.txt').read())",
}

_COMPILE = "cute.compile(kernel, vector(), n, options=FFI)"
_GIVEN = "cute.compile(given, vector(), n, {}, options=FFI)".format
_RECORD = (
    "from kernels import *\ndef build(n):\n  table = {}(n, numpy.array(values()))\n"
    "  return lambda x: cute.compile(tabled, vector(), table)(dynamic(x), table)"
).format

# How `build(n)` gets its kernel. `values()` in kernels.py reads all strands.
WAYS = {
    "jit_cache": f"from kernels import *\n@jit_cache\ndef build(n): return {_COMPILE}",
    "jit_cache, importing late": "@jit_cache\ndef build(n):\n"
    f"  from kernels import FFI, cute, kernel, vector\n  return {_COMPILE}",
    "jit_cache, with constants": "from kernels import *\n@jit_cache\n"
    f"def build(n): return {_GIVEN('values()')}",
    "jit_cache, given a function": "from kernels import *\n@jit_cache\n"
    f"def make(n, read): return {_GIVEN('read()')}\ndef build(n): return make(n, values)",
    "jit_cache, nested": "from kernels import *\n@jit_cache\n"
    "def inner(): return repr(values()).encode()\n@jit_cache\n"
    f"def build(n): return {_GIVEN('ast.literal_eval(inner().decode())')}",
    "compile_and_cache": "from kernels import *\n"
    f"def build(n): return compile_and_cache(n, lambda: {_COMPILE})",
    "compile_and_cache, one key": "from kernels import *\nn = 0\n"
    f"def build(_): return compile_and_cache(0, lambda: {_COMPILE})",
    "bare function": f"from kernels import *\ndef build(n): return {_COMPILE}",
    "bare object": "from kernels import *\n"
    "def build(n): return cute.compile(Kernel(n, values), vector(), options=FFI)",
    "bare, with constants": f"from kernels import *\ndef build(n): return {_GIVEN('values()')}",
    "bare, with an array": "from kernels import *\n"
    f"def build(n): return {_GIVEN('numpy.array(values())')}",
    "bare, with a NamedTuple": _RECORD("Pair"),
    "bare, with a dataclass": _RECORD("Table"),
    "direct call": "from kernels import *\ndef build(n): return lambda x: kernel(dynamic(x), n)",
}  # fmt: skip

_FLOATS = "return lambda x: x.__setitem__(..., ast.literal_eval(made))"

# The same with no DSL, which makes a run ten times cheaper.
PLAIN_WAYS = {
    "jit_cache of text": "from kernels import *\n@jit_cache\n"
    f"def make(n): return text(n, values)\ndef build(n):\n  made = make(n)\n  {_FLOATS}",
    "jit_cache of text, importing late": "@jit_cache\n"
    "def make(n):\n  from kernels import text, values\n  return text(n, values)\n"
    f"def build(n):\n  made = make(n)\n  {_FLOATS}",
    "jit_cache of text, given a function": "from kernels import *\nmake = jit_cache(text)\n"
    f"def build(n):\n  made = make(n, values)\n  {_FLOATS}",
    "jit_cache of text, nested": "from kernels import *\ninner = jit_cache(text)\n"
    f"make = jit_cache(lambda n: inner(n, values))\ndef build(n):\n  made = make(n)\n  {_FLOATS}",
    "compile_and_cache of text": "from kernels import *\n"
    f"def build(n):\n  made = compile_and_cache(n, lambda: text(n, values))\n  {_FLOATS}",
}
PLAIN_KERNELS = """\
from probe import compiled
{imports}

def values():
    return {values}

def text(n, read):
    compiled()
    return repr([*read(), n])
"""

KERNELS = """\
from host import *
{imports}

def values():
    return {values}

class Pair(typing.NamedTuple):
    n: cutlass.Constexpr
    numbers: numpy.ndarray

@dataclasses.dataclass(frozen=True)
class Table:
    n: cutlass.Constexpr
    numbers: cutlass.Constexpr

def fill(x, n, numbers):
    for index, number in enumerate([*numbers, n]):
        x[index] = float(number)

@cute.jit
def kernel(x: cute.Tensor, n: cutlass.Constexpr):
    fill(x, n, {values})

@cute.jit
def given(x: cute.Tensor, n: cutlass.Constexpr, numbers: cutlass.Constexpr):
    fill(x, n, numbers)

@cute.jit
def tabled(x: cute.Tensor, table):
    fill(x, table.n, table.numbers)

class Kernel:
    def __init__(self, n, read):
        self.n, self.read = n, read

    @cute.jit
    def __call__(self, x: cute.Tensor):
        fill(x, self.n, self.read())
"""

# Its arguments: whether to use the cache, what to do before a second call, if any, and whether the
# first call is then made again.
MAIN = """\
import sys
sys.modules.update(torch=None, jax=None)
import numpy, probe
{preload}
if sys.argv[1] == "plain":
    jit_cache, compile_and_cache = (lambda f: f), (lambda key, f: f())
else:
    from kernelcache import compile_and_cache, enable, jit_cache
    if sys.argv[1] == "enable":
        enable()
{way}

def result(n):
    x = numpy.zeros({size}, numpy.float32)
    build(n)(x)
    return x

probe.report(result(1))
if sys.argv[2]:
    exec(sys.argv[2], {{}})
    if sys.argv[3] == "again":
        probe.report(result(1))
    probe.report(result(2))
assert sys.argv[1] != "plain" or "kernelcache" not in sys.modules
"""
