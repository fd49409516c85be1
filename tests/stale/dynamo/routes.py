"""Ways by which a value reaches a trace of Dynamo's.

A route is some definitions, and an expression that the compiled function adds to its total. In
both, `?` stands for 0, 1 or 2, which an edit changes, and `$` keeps names apart. `x` is a tensor.
"""

import textwrap

HEAD = """
import abc, builtins, collections, contextlib, contextvars, copy, dataclasses, enum, functools
import inspect, itertools, math, operator, os, re, sys, types, typing
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree
"""

# These add a number.
_ON_NUMBERS = """
== global constant: K$
K$ = ?
== global float: int(K$ * 2)
K$ = ?.5
== global string: len(K$)
K$ = "a" * ?
== global that may be None: 5 if K$ is None else 1 + K$
K$ = (None, 0, 1)[?]
== int, bool or float: (int, bool, float).index(type(K$))
K$ = (1, True, 1.0)[?]
== item of a tuple: K$[1][0]
K$ = (7, (?, 8))
== length of a list: len(K$)
K$ = [5] * ?
== sum of a list: sum(K$)
K$ = [1, ?]
== item of a dict: K$["a"]["b"]
K$ = {"a": {"b": ?}}
== key that appears: K$.get("b1", 0) + K$.get("b2", 0)
K$ = {"a": 1, "b?": ?}
== computed key that appears: K$.get("b" + str(1), 0)
K$ = {"a": 1, "b?": 3}
== number as a key: K$.get(1, 0)
K$ = {?: 4}
== key that is caught: f$()
K$ = {"b?": 3}
def f$():
    try:
        return K$["b1"]
    except KeyError:
        return 0
== order of a dict: next(iter(K$.values()))
K$ = dict(sorted({"a": 0, "b": 1, "c": 2}.items(), key=lambda item: item[1] != ?))
== ordered dict: list(K$.values())[0]
K$ = collections.OrderedDict(a=?, b=5)
== factory of a default dict: K$.default_factory()
K$ = collections.defaultdict(lambda: ?)
== member of a set: int(1 in K$) + 2 * int(2 in K$)
K$ = {?, 9}
== member of a frozen set: int(1 in K$) + 2 * int(2 in K$)
K$ = frozenset({?, 9})
== deque: K$[0]
K$ = collections.deque([?])
== slice: (3, 4, 5)[K$][0]
K$ = slice(?, None)
== range: len(K$)
K$ = range(?)
== dtype: K$.itemsize
K$ = (torch.int8, torch.int16, torch.int32)[?]
== size: K$[0]
K$ = torch.Size([?])
== named tuple: K$.b
T$ = collections.namedtuple("T$", "a b")
K$ = T$(1, ?)
== fields of a named tuple: K$.b
T$ = collections.namedtuple("T$", ("a b c", "b a c", "a c b")[?])
K$ = T$(1, 2, 3)
== default of a named tuple: T$(1).b
class T$(typing.NamedTuple):
    a: int
    b: int = ?
== fields of a new named tuple: T$(1, 2, 3).b
T$ = collections.namedtuple("T$", ("a b c", "b a c", "a c b")[?])
== namespace: K$.a
K$ = types.SimpleNamespace(a=?)
== body of a helper: f$()
def f$(): return ?
== operator in a helper: f$(6, 2)
def f$(a, b): return (a + b, a - b, a * b)[?]
== default: f$()
def f$(a=?): return a
== keyword default: f$()
def f$(*, a=?): return a
== mutable default: f$()
def f$(a=[?]): return a[0]
== default that is a function: f$()
def f$(a=lambda: ?): return a()
== default that is an object: f$()
def f$(a=types.SimpleNamespace(b=?)): return a.b
== replaced defaults: f$()
def f$(a=5): return a
f$.__defaults__ = (?,)
== replaced code: f$()
def f$(): return 7
f$.__code__ = (lambda: ?).__code__
== global of a helper: f$()
K$ = ?
def f$(): return K$
== global that names another function: f$()
def a$(): return 0
def b$(): return 1
def c$(): return 2
f$ = (a$, b$, c$)[?]
== table of functions: K$["f"]()
K$ = {"f": lambda: ?}
== closure: f$()
def make$(a): return lambda: a
f$ = make$(?)
== function in a closure: f$()
def make$(a): return lambda: a()
f$ = make$(lambda: ?)
== class in a closure: f$()
def make$():
    class C:
        a = ?
    return lambda: C.a
f$ = make$()
== object in a closure: f$()
def make$(a): return lambda: a.b
f$ = make$(types.SimpleNamespace(b=?))
== nested function: f$()
def f$():
    def g(): return ?
    return g()
== generator: sum(f$())
def f$():
    yield 1
    yield ?
== decorated function: f$()
def twice$(f):
    @functools.wraps(f)
    def wrapper(): return 2 * f()
    return wrapper
@twice$
def f$(): return ?
== memoised function: f$()
@functools.lru_cache
def f$(): return ?
== attribute of a function: f$.a
def f$(): pass
f$.a = ?
== attribute that a function gains: getattr(f$, "a1", 0)
def f$(): pass
f$.a? = 3
== name of a function: len(f$.__name__)
def f$(): pass
f$.__name__ = "a" * ?
== signature: len(inspect.signature(f$).parameters)
f$ = (lambda: 0, lambda a: 0, lambda a, b: 0)[?]
== partial: f$()
f$ = functools.partial(lambda a, b: a + b, ?, b=1)
== keyword of a partial: f$()
f$ = functools.partial(lambda a, b: a + b, 1, b=?)
== builtin by another name: f$(5, 3)
f$ = (min, max, operator.add)[?]
== function of math: f$(-2.5) + 4
f$ = (math.floor, math.ceil, lambda a: 0)[?]
== shadowed builtin: abs(-4)
if ?:
    def abs(a): return ?
== patched builtin: pow$(2, 2)
builtins.pow$ = (pow, lambda a, b: 1, min)[?]
== context manager: f$()
@contextlib.contextmanager
def c$(): yield ?
def f$():
    with c$() as a: return a
== object that is a context manager: f$()
class C$:
    def __enter__(self): return self.a
    def __exit__(self, *error): pass
K$ = C$()
K$.a = ?
def f$():
    with K$ as a: return a
== class attribute: C$.a
class C$: a = ?
== class attribute through an object: K$.a
class C$: a = ?
K$ = C$()
== class attribute through a new object: C$().a
class C$: a = ?
== table in a class: C$().a["b"][0]
class C$: a = {"b": [?]}
== large table in a class: C$().a[700]
class C$: a = [?] * 900
== object in a class: C$().a.b
class C$: a = types.SimpleNamespace(b=?)
== class in a class: C$().D.a
class D$: a = ?
class C$: D = D$
== inherited attribute: K$.a
class B$: a = ?
class C$(B$): pass
K$ = C$()
== another base: K$.f()
class A$:
    def f(self): return 0
class B$:
    def f(self): return 1
class D$:
    def f(self): return 2
class C$((A$, B$, D$)[?]): pass
K$ = C$()
== method: K$.f()
class C$:
    def f(self): return ?
K$ = C$()
== method of a new object: C$().f()
class C$:
    def f(self): return ?
== default of a method: C$().f()
class C$:
    def f(self, a=?): return a
== constructor: C$().a
class C$:
    def __init__(self): self.a = ?
== super: K$.f()
class B$:
    def f(self): return ?
class C$(B$):
    def f(self): return super().f() + 1
K$ = C$()
== override that appears: K$.f()
class B$:
    def f(self): return 0
class C$(B$): pass
if ?: C$.f = lambda self: ?
K$ = C$()
== method patched on the object: K$.f()
class C$:
    def f(self): return 0
K$ = C$()
if ?: K$.f = lambda: ?
== bound method: f$()
class C$:
    def f(self): return self.a
K$ = C$()
K$.a, f$ = ?, K$.f
== static method: K$.f()
class C$:
    @staticmethod
    def f(): return ?
K$ = C$()
== class method: C$.f()
class C$:
    a = ?
    @classmethod
    def f(cls): return cls.a
== property: K$.a
class C$:
    @property
    def a(self): return ?
K$ = C$()
== descriptor: K$.a
class D$:
    def __init__(self, b): self.b = b
    def __get__(self, owner, kind): return self.b
class C$: a = D$(?)
K$ = C$()
== slots: K$.a
class C$: __slots__ = ("a",)
K$ = C$()
K$.a = ?
== __call__: K$()
class C$:
    def __call__(self): return ?
K$ = C$()
== __getattr__: K$.anything
class C$:
    def __getattr__(self, name):
        if name == "anything": return ?
        raise AttributeError(name)
K$ = C$()
== __getattribute__: K$.a
class C$:
    names = {"a": "b?"}
    def __getattribute__(self, name): return super().__getattribute__(C$.names.get(name, name))
K$ = C$()
K$.b0, K$.b1, K$.b2 = 0, 1, 2
== __getitem__: K$[1]
class C$:
    def __getitem__(self, index): return index + ?
K$ = C$()
== __len__: len(K$)
class C$:
    def __len__(self): return ?
K$ = C$()
== __bool__ that appears: 1 if K$ else 0
class C$: pass
if ? == 1: C$.__bool__ = lambda self: False
K$ = C$()
== attribute that appears: getattr(K$, "a1", 0) + getattr(K$, "a2", 0)
class C$: pass
K$ = C$()
K$.a? = ?
== computed attribute: getattr(K$, "a" + str(1), 0)
class C$: pass
K$ = C$()
K$.a? = 3
== attribute that a class gains: int(hasattr(C$, "a1")) + 2 * int(hasattr(C$(), "a2"))
class C$: a? = 1
== another class: int(isinstance(K$, A$)) + 2 * int(isinstance(K$, B$))
class A$: pass
class B$: pass
class C$: pass
K$ = (C$, A$, B$)[?]()
== registered subclass: int(isinstance(K$, A$))
class A$(abc.ABC): pass
class C$: pass
if ? == 1: A$.register(C$)
K$ = C$()
== registered class: int(issubclass(C$, A$)) + 2 * int(isinstance(3, A$))
class A$(abc.ABC): pass
class C$: pass
A$.register((str, C$, int)[?])
== optional operator: int(hasattr(torch.ops.n$, "a1"))
L$ = torch.library.Library("n$", "FRAGMENT")
L$.define("a?(Tensor x) -> Tensor")
== name of a class: len(type(K$).__name__)
K$ = type("C" + "a" * ?, (), {})()
== subclass of dict: K$["a"]
class C$(dict): pass
K$ = C$(a=?)
== subclass of list: K$[0]
class C$(list): pass
K$ = C$([?])
== field of a dataclass: K$.a
@dataclasses.dataclass
class C$: a: int
K$ = C$(?)
== default of a dataclass: C$().a
@dataclasses.dataclass
class C$: a: int = ?
== factory of a dataclass: C$().a[0]
@dataclasses.dataclass
class C$: a: list = dataclasses.field(default_factory=lambda: [?])
== frozen dataclass: K$.a
@dataclasses.dataclass(frozen=True)
class C$: a: int
K$ = C$(?)
== value of an enum: E$.A.value
class E$(enum.Enum): A = ?
== member of an enum: int(K$ is E$.B) + 2 * int(K$ == E$.C)
class E$(enum.Enum): A, B, C = 0, 1, 2
K$ = E$(?)
== two names for one object: int(A$ is B$)
class C$: pass
A$ = C$()
B$ = A$ if ? == 1 else C$()
== two names for one list: f$()
A$ = [0]
B$ = A$ if ? == 1 else [0]
def f$():
    A$[0] = 4
    found = B$[0]
    A$[0] = 0
    return found
== sentinel: int(K$ is A$)
A$ = object()
K$ = A$ if ? == 1 else object()
== attribute of a module: M$.a
M$ = sys.modules["m$"] = types.ModuleType("m$")
M$.a = ?
== attribute that a module gains: getattr(M$, "a" + str(1), 0) + 2 * int(hasattr(M$, "a2"))
M$ = sys.modules["m$"] = types.ModuleType("m$")
M$.a? = 1
== import in a function: f$()
sys.modules["m$"] = types.ModuleType("m$")
sys.modules["m$"].a = ?
def f$():
    from m$ import a
    return a
== module that is imported or not: int("m$_1" in sys.modules)
sys.modules["m$_?"] = types.ModuleType("m$_?")
== optional module of a module: int(hasattr(M$, "a1")) + 2 * int(getattr(M$, "a2", None) is None)
M$ = sys.modules["m$"] = types.ModuleType("m$")
M$.a? = math
== version that a module gains: int(hasattr(M$, "__version1__"))
M$ = sys.modules["m$"] = types.ModuleType("m$")
M$.__version?__ = "1"
== slot that is set or not: f$()
class C$: __slots__ = ("a0", "a1", "a2")
K$ = C$()
K$.a? = 3
def f$():
    try:
        return K$.a1
    except AttributeError:
        return 0
== attribute of a thread: f$()
K$ = __import__("threading").local()
K$.a? = 3
def f$():
    try:
        return K$.a1
    except AttributeError:
        return 0
== item that was moved to the end: list(K$.values())[2]
K$ = collections.OrderedDict(a=0, b=1, c=2)
K$.move_to_end("abc"[?])
== hook that was put first: M$(1)
M$ = nn.Identity()
M$.register_forward_hook(lambda module, given, result: result + 1)
M$.register_forward_hook(lambda module, given, result: result * 3, prepend=? == 1)
== object in a set: int(A$ in K$)
class C$: pass
A$ = C$()
K$ = {A$ if ? == 1 else C$()}
== object as a key: K$.get(A$, 0)
class C$: pass
A$ = C$()
K$ = {A$ if ? == 1 else C$(): 3}
== registered class in a union: int(isinstance(K$, U$))
class A$(abc.ABC): pass
class C$: pass
if ? == 1: A$.register(C$)
K$, U$ = C$(), A$ | int
== registered class in a class: int(isinstance(K$, B$().A))
class C$: pass
def make$():
    class A(abc.ABC): pass
    return A
class B$: A = make$()
if ? == 1: B$.A.register(C$)
K$ = C$()
== node for tree_map: pytree.tree_map(lambda a: 2 if a == 1 else 5, [K$])[0]
class C$: pass
if ? == 1: pytree.register_pytree_node(C$, lambda c: ([1], None), lambda found, _: found[0])
K$ = C$()
== attribute that torch gains: int(hasattr(torch, "feature$_1"))
torch.feature$_? = True
== variable: int(os.environ["V$"])
os.environ["V$"] = "?"
== variable that appears: int(os.environ.get("V$", "0"))
if ?: os.environ["V$"] = "?"
== variable by getenv: int(os.getenv("V$_" + str(1), "0"))
os.environ["V$_?"] = "3"
== variable that is set or not: int("V$_1" in os.environ)
os.environ["V$_?"] = ""
== forward: M$(1)
class C$(nn.Module):
    def forward(self, a): return a + ?
M$ = C$()
== forward patched on the object: M$(1)
M$ = nn.Identity()
if ?: M$.forward = lambda a: a + ?
== forward patched on torch's class: M$(1)
M$ = nn.Identity()
if ?: nn.Identity.forward = lambda self, a: a + ?
== field of a module: M$.a
M$ = nn.Identity()
M$.a = ?
== field of a config: M$.config.a
M$ = nn.Identity()
M$.config = types.SimpleNamespace(a=?)
== training: int(M$.training)
M$ = nn.Dropout().train(? == 1)
== number of layers: M$(0)
class C$(nn.Module):
    def forward(self, a): return a + 1
M$ = nn.Sequential(*(C$() for _ in range(?)))
== list of layers: sum(1 for _ in M$)
M$ = nn.ModuleList(nn.Identity() for _ in range(?))
== submodule that appears: int(hasattr(M$, "a1"))
M$ = nn.Identity()
M$.a? = nn.Identity()
== forward hook: M$(1)
M$ = nn.Identity()
if ?: M$.register_forward_hook(lambda module, given, result: result + ?)
== forward pre-hook of an inner module: M$(1)
M$ = nn.Sequential(nn.Identity())
if ?: M$[0].register_forward_pre_hook(lambda module, given: (given[0] + ?,))
== global hook: M$(1)
M$ = nn.Identity()
if ?: nn.modules.module.register_module_forward_hook(lambda m, _, r: r + ? if m is M$ else None)
== shape of a tensor: T$.shape[0]
T$ = torch.ones(2 + ?)
== rank of a tensor: T$.dim()
T$ = torch.ones([2] * ?)
== stride of a tensor: T$.stride(0)
T$ = torch.ones(2, 2 + ?)[:, :2]
== dtype of a tensor: T$.dtype.itemsize
T$ = torch.ones(2, dtype=(torch.int8, torch.int16, torch.int32)[?])
== requires_grad: int(T$.requires_grad)
T$ = torch.ones(2, requires_grad=? == 1)
== parameter or tensor: int(isinstance(T$, nn.Parameter))
T$ = nn.Parameter(torch.ones(2), False) if ? == 1 else torch.ones(2)
== attribute of a tensor: getattr(T$, "a1", 0)
T$ = torch.ones(2)
T$.a? = 3
== two names for one tensor: int(A$ is B$)
A$ = torch.ones(2)
B$ = A$ if ? == 1 else torch.ones(2)
== bias that appears: int(M$.bias is None)
M$ = nn.Linear(2, 2, bias=? == 1)
== pytree node: len(pytree.tree_leaves(K$))
class C$: pass
if ?: pytree.register_pytree_node(C$, lambda c: ([1] * (1 + ?), None), lambda *_: C$())
K$ = C$()
== switch of torch: int(torch.backends.cudnn.benchmark)
torch.backends.cudnn.benchmark = ? == 1
== getter of torch: int(torch._C._get_cublas_allow_tf32())
torch.backends.cuda.matmul.allow_tf32 = ? == 1
== dtype for autocast: int(torch.get_autocast_dtype("cpu") == torch.half)
torch.set_autocast_dtype("cpu", torch.half if ? == 1 else torch.bfloat16)
== default dtype: torch.finfo(torch.get_default_dtype()).bits // 32
torch.set_default_dtype(torch.float64 if ? == 1 else torch.float32)
"""

# These add a tensor, so they need a graph.
_ON_TENSORS = """
== values of a weight: M$(x)
M$ = nn.Linear(2, 2).requires_grad_(False)
M$.weight.fill_(?), M$.bias.fill_(1)
== activation: M$(x)
M$ = (nn.ReLU, nn.Tanh, nn.Sigmoid)[?]()
== option of an activation: M$(x)
M$ = nn.LeakyReLU(?.0)
== function of torch: f$(x)
f$ = (torch.sin, torch.cos, torch.abs)[?]
== operator of torch: f$(x)
f$ = (torch.ops.aten.sin.default, torch.ops.aten.cos, torch.ops.aten.abs)[?]
== patched functional: nn.SiLU()(x)
if ?: F.silu = lambda a, inplace=False: a * ?
== function of torch swapped for another: torch.sinh(x)
torch.sinh = (torch.sinh, torch.sin, torch.cos)[?]
== method that tensors gain: x.f$()
torch.Tensor.f$ = lambda a: a * ?
== forward of an autograd function: C$.apply(x.detach())
class C$(torch.autograd.Function):
    @staticmethod
    def forward(context, a): return a * ?
== backward of an autograd function: C$.apply(x)
class C$(torch.autograd.Function):
    @staticmethod
    def forward(context, a): return a * 1
    @staticmethod
    def backward(context, gradient): return gradient * ?
== global of a backward pass: C$.apply(x)
K$ = ?
def f$(a): return a * K$
class C$(torch.autograd.Function):
    @staticmethod
    def forward(context, a):
        context.save_for_backward(a)
        return a * a
    @staticmethod
    def backward(context, gradient): return f$(gradient) * context.saved_tensors[0]
== context of an autograd function: f$(x)
class C$(torch.autograd.Function):
    @staticmethod
    def forward(a): return a * 1
    @staticmethod
    def setup_context(context, given, result): context.scale = ?
    @staticmethod
    def backward(context, gradient): return gradient * context.scale
f$ = C$.apply
== inherited backward pass: C$.apply(x)
class B$(torch.autograd.Function):
    @staticmethod
    def backward(context, gradient): return gradient * ?
class C$(B$):
    @staticmethod
    def forward(context, a): return a * 1
== choice of an attention kernel: f$(x)
from torch.nn.attention import SDPBackend, sdpa_kernel
K$ = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION][: 1 + ?]
def f$(a):
    with sdpa_kernel(K$): return F.scaled_dot_product_attention(a, a, a) * len(K$)
== mask of a block mask: create_block_mask(f$, 1, 1, 4, 4, "cpu", 1).full_kv_num_blocks.sum()
from torch.nn.attention.flex_attention import create_block_mask
K$ = ?
def f$(batch, head, row, column): return row + K$ >= column
== function under vmap: torch.vmap(f$)(x)
def f$(a): return a * ?
== helper of a checkpoint: torch.utils.checkpoint.checkpoint(f$, x, use_reentrant=False)
import torch.utils.checkpoint
def f$(a): return a * ?
"""

# Dynamo runs code or answers calls itself here, so these may be traced in every process.
_MAY_TRACE = """
== constant in builtins: KB$
builtins.KB$ = ?
== __instancecheck__: int(isinstance(K$, C$))
ANSWER$ = [? == 1]
class M$(type):
    def __instancecheck__(cls, thing): return ANSWER$[0]
class C$(metaclass=M$): pass
K$ = types.SimpleNamespace()
== attribute of a metaclass: C$.a
class M$(type): a = ?
class C$(metaclass=M$): pass
== __getattr__ of a metaclass: C$.a
K$ = ?
class M$(type):
    def __getattr__(cls, name):
        if name == "a": return K$
        raise AttributeError(name)
class C$(metaclass=M$): pass
== __getattr__ of a module: M$.a
M$ = sys.modules["m$"] = types.ModuleType("m$")
K$ = ?
def find$(name):
    if name == "a": return K$
    raise AttributeError(name)
M$.__getattr__ = find$
== __repr__: len(repr(K$))
N$ = ?
class C$:
    def __repr__(self): return "a" * N$
K$ = C$()
== __str__ in a format: len(f"{K$}")
N$ = ?
class C$:
    def __str__(self): return "a" * N$
K$ = C$()
== __hash__ and __eq__: T$.get(K$, 0)
N$ = ?
class C$:
    def __hash__(self): return 1
    def __eq__(self, other): return N$ == 1
K$, T$ = C$(), {C$(): 3}
== _missing_ of an enum: E$(7).value
N$ = ?
class E$(enum.Enum):
    A, B, C = 0, 1, 2
    @classmethod
    def _missing_(cls, value): return cls(N$)
== overlapping tensors: f$()
A$ = torch.zeros(2)
B$ = A$[:] if ? == 1 else torch.zeros(2)
def f$():
    A$.add_(1)
    found = B$ * 1
    A$.sub_(1)
    return found
== import for its effect: f$()
os.makedirs("p$", exist_ok=True)
with open("p$/plugin.py", "w") as file$: file$.write("import os; os.environ['V$'] = '?'")
import p$
def f$():
    import p$.plugin
    return int(os.environ.get("V$", "7"))
== code that runs in the trace: f$() if torch.compiler.is_compiling() else K$
from torch._dynamo.comptime import comptime
K$, N$ = ?, [0]
def set$(context): N$[0] = K$
def f$():
    comptime(set$)
    return N$[0]
== constructor of a named tuple: T$(1).a
T$ = collections.namedtuple("T$", "a")
if ?: T$.__new__.__globals__["_tuple_new"] = lambda kind, items: tuple.__new__(kind, (1 + ?,))
== constant result: f$()
K$ = ?
@torch.compiler.assume_constant_result
def f$(): return K$
== function allowed in the graph: f$(x)
K$ = ?
@torch.compiler.allow_in_graph
def f$(a): return a * K$
== substitute in the graph: f$() if torch.compiler.is_compiling() else K$
def f$(): return 0
K$ = ?
if ?: torch.compiler.substitute_in_graph(f$)(lambda: ?)
== function that is not compiled: f$()
@torch.compiler.disable
def f$(): return ?
== function from exec: f$()
scope$ = {"K": ?}
exec("def f(): return K", scope$)
f$ = scope$["f"]
== function of a module that was replaced: f$()
old$, sys.modules["m$"] = types.ModuleType("m$"), types.ModuleType("m$")
for module$ in (old$, sys.modules["m$"]): exec("def f(): return K", vars(module$))
old$.K, sys.modules["m$"].K = ?, 0
f$ = old$.f if ? else sys.modules["m$"].f
== identity: int(id(A$) == id(B$))
A$ = nn.Identity()
B$ = A$ if ? == 1 else nn.Identity()
== names of a class: len(dir(C$))
class C$: pass
for n$ in range(?): setattr(C$, f"a{n$}", 1)
== docstring: len(f$.__doc__)
def f$(): pass
f$.__doc__ = "a" * ?
== annotations: len(C$.__annotations__)
class C$: pass
C$.__annotations__ = dict.fromkeys("ab"[:?], int)
== line number: f$.__code__.co_firstlineno
def f$(): pass
f$.__code__ = f$.__code__.replace(co_firstlineno=1 + ?)
== pattern: int(bool(K$.match("a1")))
K$ = re.compile("a?")
== cached property: K$.a
class C$:
    @functools.cached_property
    def a(self): return ?
K$ = C$()
K$.a
== context variable: K$.get()
K$ = contextvars.ContextVar("k", default=?)
== set of strings: sum(map(len, K$))
K$ = {"b", "cc" + "a" * ?}
== NumPy number: x * K$
K$ = np.float32(?)
== NumPy array: torch.from_numpy(K$)
K$ = np.full(2, ?, "float32")
== copy of an object: copy.copy(K$).a
class C$: pass
K$ = C$()
K$.a = ?
== file: f$()
with open("value$", "w") as file$: file$.write("?")
def f$():
    with open("value$") as file: return int(file.read())
== package that is installed or not: int(importlib.util.find_spec("m$_1") is None)
import importlib.util
with open("m$_?.py", "w"): pass
for n$ in {0, 1, 2} - {?}:
    with contextlib.suppress(OSError): os.remove(f"m$_{n$}.py")
importlib.invalidate_caches()
== number of threads: torch.get_num_threads()
torch.set_num_threads(1 + ?)
== shape of a custom op: torch.ops.test.f$(x).shape[0]
@torch.library.custom_op("test::f$", mutates_args=())
def f$(a: torch.Tensor) -> torch.Tensor: return a.new_ones(1 + ?)
f$.register_fake(lambda a: a.new_empty(1 + ?))
== kernel of a custom op: f$(x.detach())
@torch.library.custom_op("test::f$", mutates_args=())
def f$(a: torch.Tensor) -> torch.Tensor: return a * ?
f$.register_fake(lambda a: torch.empty_like(a))
== comparison of native objects: int(A$ < B$)
from datetime import timedelta
A$, B$ = timedelta(0), timedelta(?)
== global that is defined or not: f$()
K$_? = 3
def f$():
    try:
        return K$_1
    except NameError:
        return 0
== import that fails or not: f$()
sys.modules["m$_?"] = types.ModuleType("m$_?")
def f$():
    try:
        import m$_1
    except ImportError:
        return 0
    return 1
== context variable that is set or not: f$()
K$ = contextvars.ContextVar("k")
if ?: K$.set(?)
def f$():
    try:
        return K$.get()
    except LookupError:
        return 0
== field in a format: int("{0.a}".format(M$))
M$ = sys.modules["m$"] = types.ModuleType("m$")
M$.a = ?
== recursion limit: sys.getrecursionlimit() % 10
sys.setrecursionlimit(2000 + ?)
== tuple from torch: torch._C._get_sdp_priority_order()[0]
torch._C._set_sdp_priority_order([?, *sorted({0, 1, 2, 3, 4} - {?})])
== protocol: int(isinstance(K$, P$))
@typing.runtime_checkable
class P$(typing.Protocol): a1: int
K$ = nn.Identity()
K$.a? = nn.Identity()
== result of a null context: f$()
K$ = contextlib.nullcontext(? or None)
def f$():
    with K$ as a: return a or 0
== tensor subclass: (T$ + 1).as_subclass(torch.Tensor)
class C$(torch.Tensor):
    @classmethod
    def __torch_function__(cls, f, types, args=(), kwargs=None):
        if f in (torch.Tensor.add, torch.Tensor.__add__, torch.add): args = (args[0], ?)
        return super().__torch_function__(f, types, args, kwargs)
T$ = torch.ones(2).as_subclass(C$)
== leaf: int(T$.is_leaf) + int(T$.grad is None)
T$ = torch.ones(2, requires_grad=True)
if ? == 1: T$.grad = torch.ones(2)
== helper inside a function of torch: F.softsign(x)
if ?: torch.Tensor.abs = lambda a: a * 0 + ?
== monkeypatch of Dynamo: f$() if torch.compiler.is_compiling() else K$.value
def f$(): return 0
K$ = types.SimpleNamespace(value=?)
if ?:
    from torch._dynamo.variables import UserFunctionVariable as V$, ConstantVariable as C$
    def call$(self, tx, args, kwargs, original=V$.call_function):
        return C$.create(?) if self.fn is f$ else original(self, tx, args, kwargs)
    V$.call_function = call$
"""


def _parsed(text):
    found = {}
    for part in textwrap.dedent(text).split("\n== ")[1:]:
        title, _, definitions = part.partition("\n")
        name, _, expression = title.partition(": ")
        found[name] = definitions, expression
    return found


# By name: the definitions and the expression.
ON_NUMBERS, ON_TENSORS, MAY_TRACE = map(_parsed, (_ON_NUMBERS, _ON_TENSORS, _MAY_TRACE))
# These change the whole process, so they would make each later program in it trace again.
PROCESS_WIDE = [
    *("forward patched on torch's class", "global hook", "pytree node", "switch of torch"),
    *("getter of torch", "dtype for autocast", "default dtype", "node for tree_map"),
]
ROUTES = ON_NUMBERS | ON_TENSORS | MAY_TRACE
