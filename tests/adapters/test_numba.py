"""numba's functions hit on a new host, and behave as they do without a cache."""

import shutil

import pytest
from harness import needs, with_native_libraries

pytestmark = needs("numba")

HEAD = """
import numba_probe, probe
import numpy as np
import numba
from numba import njit
"""


@pytest.fixture
def program(project):
    return with_native_libraries(project)


def job(project, text=None, **env):
    """What it reported, and the functions that numba compiled."""
    if text is not None:
        project.write("main.py", f"{HEAD}{text}\nprobe.report(numba_probe.names)\n")
    run = project.run_cached(env=env)
    assert not run.warnings or env.get("WARNS"), run.stderr
    return run.results[:-1], run.results[-1]


def uncached(project):
    return project.run(env={"NUMBA_CACHE_DIR": project.base / "plain"}).results[:-1]


def reasons(project):
    events = project.events()
    return {one["op"]: one["reason"] for one in events if one["pid"] == events[-1]["pid"]}


LIBRARY = """
import numpy as np
from numba import njit

SCALE = 2
TABLE = np.arange(4.0)

@njit(cache=True)
def scaled(x):
    return SCALE * x + TABLE[3]
"""
CALLERS = """
import lib

@njit(cache=True)
def total(x):
    return lib.scaled(x) + 1

@njit
def alone(x):
    return x + 1

probe.report([total(1.0), alone(1), len(lib.scaled.signatures)])
"""


def test_a_new_host_hits_and_an_edit_in_another_file_recompiles(program):
    program.write("lib.py", LIBRARY)
    assert job(program, CALLERS) == ([[6, 2, 1]], ["total", "scaled", "alone"])
    program.root = shutil.move(program.root, program.base / "elsewhere")
    assert job(program, HOME=program.base) == ([[6, 2, 1]], [])
    program.edit("lib.py", "SCALE = 2", "SCALE = 3")
    assert job(program) == ([[7, 2, 1]], ["total", "scaled"])
    assert reasons(program)["total"] == "constant lib.SCALE was 2, now 3"


@pytest.mark.slow
def test_an_array_a_body_and_the_cpu_are_inputs(program):
    program.write("lib.py", LIBRARY)
    job(program, CALLERS)
    program.edit("lib.py", "arange(4.0)", "arange(1.0, 5.0)")
    assert job(program) == ([[7, 2, 1]], ["total", "scaled"])
    assert reasons(program)["total"] == "constant lib.TABLE changed"
    program.edit("lib.py", "SCALE * x", "SCALE * x * 5")
    assert job(program) == ([[15, 2, 1]], ["total", "scaled"])
    assert reasons(program)["total"] == "code scaled changed"
    program.edit("main.py", "(x) + 1", "(x) + 2")
    assert job(program) == ([[16, 2, 1]], ["total"])
    assert job(program, NUMBA_CPU_FEATURES="+sse2")[1] == ["total", "scaled", "alone"]
    assert "CPU features changed" in reasons(program)["alone"]
    assert job(program, NUMBA_BOUNDSCHECK=1)[1] == ["total", "scaled", "alone"]
    assert job(program, NUMBA_NUM_THREADS=7)[1] == []
    assert job(program, KERNELCACHE_VERIFY=1)[1] == ["total", "scaled", "alone"]


KINDS = """
import collections, ctypes, enum
from numba import cfunc, guvectorize, prange, typed, vectorize
from numba.extending import intrinsic, overload, overload_method, register_jitable

class Refused(Exception):
    pass

class Colour(enum.Enum):
    RED = 1

Point = collections.namedtuple("Point", "x y")

@njit
def half(x):
    return x / 2

@vectorize
def lazy(x):
    return half(x) + 1

@vectorize(["f8(f8)"])
def eager(x):
    return x * 3

@vectorize(["f8(f8)"], target="parallel")
def threaded(x):
    return x * 4

@guvectorize(["void(f8[:], f8[:])"], "(n)->(n)", cache=True)
def running(x, out):
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = out[i - 1] + x[i]

@njit(parallel=True)
def summed(x):
    total = 0.0
    for i in prange(len(x)):
        total += half(x[i])
    return total

@njit
def all_of_them(x):
    return summed(x) + lazy(x[1]) + eager(x[1])

@njit
def raises():
    raise Refused("no")

@njit
def swapped(point):
    return Point(point.y, point.x), Colour.RED

@njit
def applied(function, x, times=2):
    return function(x) * times

@njit
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)

@njit
def hashed(text):
    return hash(text) == hash(text + "")

@njit
def drawn():
    np.random.seed(1)
    return np.random.rand()

@cfunc("f8(f8)")
def callback(x):
    return x - 1

@register_jitable
def plain(x):
    return x + 10

def stub(x):
    pass

@overload(stub)
def _(x):
    return lambda x: plain(x) * 2

@overload(np.polyval)
def _(terms, x):
    return lambda terms, x: x

@overload_method(numba.types.Array, "first")
def _(array):
    return lambda array: array[0]

@intrinsic
def same(typing, x):
    return x(x), lambda context, builder, signature, args: args[0]

@njit
def extended(x):
    return stub(same(np.polyval(x, x.first())))

x = np.arange(4.0)
try:
    raises()
except Refused as error:
    probe.report(str(error))
point, colour = swapped(Point(1, 2))
numbers = typed.List([1, 2])
probe.report([all_of_them(x), lazy.types, lazy(np.arange(2)), eager(x), threaded(x), running(x)])
probe.report([type(point) is Point, point, colour is Colour.RED, applied(half, 3), factorial(5)])
drawn()
probe.report([hashed("a"), callback.ctypes(3.0), extended(x), list(numbers), str(half.signatures)])
"""


@pytest.mark.slow
def test_every_kind_of_function_hits_and_gives_what_it_gives_uncached(program):
    cold = job(program, KINDS)[0]
    assert {event["outcome"] for event in program.events()} == {"compiled"}
    assert job(program, PYTHONHASHSEED=5) == (cold, [])
    assert cold == uncached(program)
    assert {event["outcome"] for event in program.events()[-15:]} == {"disk_hit"}
    program.edit("main.py", "x + 10", "x + 20")
    program.edit("main.py", "out[i - 1] + x[i]", "out[i - 1] - x[i]")
    program.edit("main.py", "summed(x) +", "summed(x) -")
    results, compiled = job(program)
    assert (results[1][0], results[1][5], results[3][2]) == (4.5, [0, -1, -3, -6], 40)
    assert {"extended", "running", "all_of_them"} <= {*compiled} and "summed" not in compiled
    program.edit("main.py", "array[0]", "array[1]")
    assert job(program)[0][3][2] == 42


PATCHED = """
import os, numpy
from numba.core import lowering

if os.environ.get("PATCH"):
    lower = lowering.Lower.lower_binop
    lowering.Lower.lower_binop = lambda self, *args: self.builder.neg(lower(self, *args))
if os.environ.get("BUILDER"):
    from llvmlite.ir import IRBuilder
    add = IRBuilder.add
    IRBuilder.add = lambda self, a, b, **more: add(self, add(self, a, b), b, **more)
if os.environ.get("FLAG"):
    from numba.core.callconv import PythonErrorModel
    PythonErrorModel.raise_on_fp_zero_division = False
if os.environ.get("MODEL"):
    from numba.core.callconv import error_models
    error_models["python"] = error_models["numpy"]
if os.environ.get("CAST"):
    from numba import types
    from numba.core.typeconv.rules import default_type_manager
    default_type_manager.set_promote(types.int32, types.float32)
if os.environ.get("SWAP"):
    from llvmlite.ir import IRBuilder
    IRBuilder.add = IRBuilder.mul
if os.environ.get("CELL"):
    from llvmlite.ir import IRBuilder
    next(c for c in IRBuilder.add.__closure__ if c.cell_contents == "add").cell_contents = "sub"
if how := os.environ.get("CONTEXT"):
    import operator
    from numba.core.registry import cpu_target
    (context := cpu_target.target_context).refresh()
    if how == "table":
        context._defns[operator.add].versions[:] = context._defns[operator.sub].versions
    else:
        constant = context.get_constant_generic
        context.get_constant_generic = lambda builder, kind, n: constant(builder, kind, n * 5)
if os.environ.get("LOOP"):
    from numba.np.ufunc_db import get_ufunc_info
    get_ufunc_info(numpy.sin)["d->d"] = get_ufunc_info(numpy.cos)["d->d"]
if os.environ.get("NATIVE"):
    from llvmlite.binding import ffi
    parse = ffi.lib.LLVMPY_ParseAssembly
    def subtracting(context, text, errors):
        return parse(context, text.value.replace(b" add nsw ", b" sub nsw "), errors)
    ffi.lib._fntab["LLVMPY_ParseAssembly"] = subtracting
if os.environ.get("OPTION"):
    import llvmlite.binding
    llvmlite.binding.set_option("", "-force-vector-width=2")
probe.report(njit(lambda x: x + 1)(1))
"""


@pytest.mark.slow
def test_a_monkeypatch_of_numba_is_an_input(program):
    assert job(program, PATCHED) == ([2], ["<lambda>"])
    assert job(program, PATCH=1) == ([-2], ["<lambda>"])
    assert "monkeypatch of numba.core.lowering.Lower.lower_binop" in reasons(program)["<lambda>"]
    assert job(program, PATCH=1) == ([-2], [])
    assert job(program, BUILDER=1) == ([3], ["<lambda>"])
    assert job(program, SWAP=1) == ([1], ["<lambda>"])
    assert [job(program, FLAG=1), job(program, MODEL=1)] == [([2], ["<lambda>"])] * 2
    assert job(program, CAST=1) == ([2], ["<lambda>"])
    assert "conversion of int32 to float32" in reasons(program)["<lambda>"]
    assert job(program, CELL=1) == ([0], ["<lambda>"])
    assert job(program, CONTEXT="table")[0] == [0]
    assert job(program, CONTEXT="method", WARNS=1)[0] == [6]
    assert job(program, LOOP=1) == ([2], ["<lambda>"])
    assert "loop d->d of sin" in reasons(program)["<lambda>"]
    assert job(program, NATIVE=1, WARNS=1) == ([0], ["<lambda>"])
    assert job(program, OPTION=1) == ([2], ["<lambda>"])
    assert "-force-vector-width=2 is set" in reasons(program)["<lambda>"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["numba", "llvmlite.binding"])
def test_an_option_of_llvm_from_before_our_hook_is_not_overlooked(program, first):
    main = """
        import {}, helper, kernelcache
        kernelcache.enable()
        import numba, numba_probe, probe
        numba.njit(lambda x: x + 1)(1)
        probe.report(numba_probe.names)
    """
    program.write("main.py", main.format(first)), program.write("helper.py", "")
    assert [program.run().result for _ in "ab"] == [["<lambda>"], []]
    program.write("helper.py", "import llvmlite.binding as b\nb.set_option('', '-unroll-count=2')")
    assert program.run().result == ["<lambda>"] and "LLVM's options" in program.reason()


FROZEN = """
import os
N = 1

@njit
def inner():
    return N

@njit
def first():
    return inner()

@njit
def second():
    return inner()

if os.environ.get("EARLY"):
    first()
N = 2
probe.report(second())
"""


@pytest.mark.slow
def test_a_callee_keeps_the_globals_that_it_was_first_compiled_with(program):
    assert job(program, FROZEN, EARLY=1, WARNS=1)[0] == [1]
    assert "a value that inner reads changed" in reasons(program)["second"]
    assert job(program)[0] == [2]
    assert job(program, EARLY=1, WARNS=1) == ([1], ["second"])


SHARED = """
from numba.extending import intrinsic, overload_method, register_jitable
K = 2

@register_jitable
def helper(x):
    return x * K

@overload_method(numba.types.UniTuple, "scaled")
def scaled(pair):
    return lambda pair: pair[0] * K

@intrinsic
def constant(context):
    k = K
    return numba.types.int64(), lambda target, *_: target.get_constant(numba.types.int64, k)

@register_jitable
def plain(x):
    return abs(x) * np.pi

def callers():
    bodies = (lambda x: helper(x), lambda x: (x, x).scaled(), lambda x: constant())
    return [njit(body)(1) for body in bodies]

@njit
def unaffected(x):
    return plain(x)

unaffected(1)
first = callers()
K = 3
probe.report([first, callers()])
"""


@pytest.mark.slow
def test_a_shared_helper_keeps_the_globals_that_it_was_first_compiled_with(program):
    cold, (warm, compiled) = job(program, SHARED, WARNS=1)[0], job(program, WARNS=1)
    assert cold == warm == uncached(program) == [[[2, 2, 2], [2, 2, 2]]]
    assert "unaffected" not in compiled
    assert any("its helper helper reads main.K" in one["reason"] for one in program.events())


INHERITED = """
import os

@njit
def divided(x):
    return 1 / x

@njit(error_model="numpy")
def lenient(x):
    return divided(x)

@njit
def strict(x):
    return divided(x)

if os.environ.get("EARLY"):
    lenient(0.0)
try:
    probe.report(str(strict(0.0)))
except ZeroDivisionError:
    probe.report("raised")
"""


@pytest.mark.slow
def test_a_callee_keeps_the_options_of_its_first_caller(program):
    for compiles in (True, False):
        for env, expected in (({"EARLY": 1}, "inf"), ({}, "raised")):
            results, compiled = job(program, INHERITED, **env)
            assert (results, bool(compiled)) == ([expected], compiles)


HELPERS = """
import os, llvmlite.ir as ir
from unittest import mock
fast, strict = njit(fastmath=True)(lambda z: np.sign(z)), njit(lambda z: np.sign(z) * 1)
once, twice = njit(lambda a: np.sum(a)), njit(lambda a: np.sum(a) * 2)
if os.environ.get("FIRST") == "fast":
    fast(1j)
if os.environ.get("FIRST") == "patched":
    with mock.patch.object(ir.IRBuilder, "fadd", ir.IRBuilder.fsub):
        once(np.ones(3))
probe.report([str(strict(complex("nan+1j"))), twice(np.ones(3))])
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["fast", "patched"])
def test_numbas_own_helpers_carry_nothing_from_an_earlier_function_to_other_jobs(program, first):
    job(program, HELPERS, FIRST=first, WARNS=first == "patched" or "")
    assert job(program) == ([["(nan+nanj)", 6.0]], ["<lambda>"] * 2 * (first == "patched"))


CLOSURES = """
import os

def make(n):
    @njit
    def number():
        return n
    return number

def added(one, other):
    return njit(lambda: one() * 10 + other())()

made = [make(int(n)) for n in os.environ["NUMBERS"]]
probe.report([one() for one in made] + [added(made[0], made[-1])])
"""


@pytest.mark.slow
def test_closures_from_several_processes_do_not_share_a_symbol(program):
    job(program, CLOSURES, NUMBERS="1")
    job(program, NUMBERS="2")
    assert job(program, NUMBERS="1122") == ([[1, 1, 2, 2, 12]], ["<lambda>"])


REFUSED = """
import ctypes
from numba.experimental import jitclass
from numba.extending import intrinsic

BIG = np.ones(200_000)

@njit(cache=True)
def counting(n):
    for i in range(n):
        yield i

@njit
def big():
    return BIG[7]

@njit(cache=True)
def outside():
    with numba.objmode(n="i8"):
        n = len(str(12))
    return n

@jitclass([("n", numba.i8)])
class Box:
    def __init__(self):
        self.n = 3

@njit
def boxed():
    return Box().n

@intrinsic
def pointed(typing):
    def lower(context, builder, signature, args):
        cell = ctypes.c_int64(4)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(cell))
        address = context.get_constant(numba.i8, ctypes.addressof(cell))
        return builder.load(builder.inttoptr(address, address.type.as_pointer()))
    return numba.i8(), lower

@njit
def by_address():
    return pointed()

@njit
def even(n):
    return True if n == 0 else odd(n - 1)

@njit
def odd(n):
    return False if n == 0 else even(n - 1)

probe.report([list(counting(2)), big(), outside(), boxed(), by_address(), even(4)])
"""


@pytest.mark.slow
def test_what_cannot_be_stored_runs_as_without_us_and_says_why(program):
    expected = [[[0, 1], 1, 2, 3, 4, True]]
    assert job(program, REFUSED, WARNS=1)[0] == expected
    said = reasons(program)
    for name, why in {
        "counting": "it is a generator",
        "big": "more than 1 MB",
        "outside": "object mode",
        "boxed": "jitclass",
        "by_address": "address",
        "even": "recursive",
    }.items():
        assert why in said[name]
    results, compiled = job(program, WARNS=1)
    assert results == expected and {"counting", "outside"}.isdisjoint(compiled)
    assert "numba's own cache" in reasons(program)["outside"]


INSPECTED = """
import io

@njit
def double(x):
    return 2 * x

@njit
def literal(n):
    return numba.literally(n)

double(1.5), literal(3)
double.inspect_types(types := io.StringIO())
code = double.inspect_llvm(double.signatures[0])
probe.report(["fmul" in code or "fadd" in code, "float64" in types.getvalue(), double(2.0)])
"""


@pytest.mark.slow
def test_a_hit_can_be_inspected_and_a_retry_with_a_literal_is_no_error(program):
    for _ in range(2):
        assert job(program, INSPECTED)[0] == [[True, True, 4]]
    assert [event["outcome"] for event in program.events()] == ["compiled"] * 2 + ["disk_hit"] * 2


KERNEL = """
import os
cuda = numba_probe.counted_cuda()
if not os.environ.get("LAUNCH"):
    numba_probe.without_a_gpu(cuda)
import lib

@cuda.jit("void(i4[::1])")
def fill(x):
    x[cuda.grid(1)] = lib.number()

if os.environ.get("LAUNCH"):
    fill[1, 2](x := cuda.to_device(np.zeros(2, "i4")))
    probe.report(int(x.copy_to_host()[1]))
else:
    ptx = fill.inspect_asm(fill.signatures[0])
    probe.report(__import__("re").search(r"mov.[bsu]32\\s+%r\\d+, (\\d\\d\\d);", ptx)[1])
    assert fill.overloads[fill.signatures[0]].library._cubin_cache
"""
DEVICE_FUNCTION = "from numba import cuda\nN = 111\n@cuda.jit\ndef number():\n    return N\n"


@needs("numba_cuda")
@pytest.mark.parametrize(
    "launch", [pytest.param("", marks=pytest.mark.slow), pytest.param("1", marks=pytest.mark.gpu)]
)
def test_a_cuda_kernel_hits_and_follows_its_device_function(program, launch):
    program.write("lib.py", DEVICE_FUNCTION)
    kind = int if launch else str
    assert job(program, KERNEL, LAUNCH=launch) == ([kind(111)], ["fill", "number"])
    assert job(program, LAUNCH=launch, HOME=program.base) == ([kind(111)], [])
    program.edit("lib.py", "111", "222")
    assert job(program, LAUNCH=launch) == ([kind(222)], ["fill", "number"])
    assert reasons(program)["fill"] == "constant lib.N was 111, now 222"
