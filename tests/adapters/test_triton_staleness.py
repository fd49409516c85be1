"""Whatever way a Triton kernel reaches a value, it is never served with an old one."""

import pytest
import triton_harness
from harness import needs

project = triton_harness.project
pytestmark = [pytest.mark.dsl, needs("triton")]

CFG = """
    import dataclasses, enum, functools, os, typing
    import triton, triton.language as tl

    N = 111
    CONSTEXPR = tl.constexpr(111)
    TABLE = {"n": 111}
    FROM_VARIABLE = int(os.environ["TILE"])

    class Sizes:
        N = 111

    class Computed:
        @property
        def n(self):
            return N

    @dataclasses.dataclass(frozen=True)
    class Tile:
        n: int

    class Pair(typing.NamedTuple):
        n: int

    class Mode(enum.Enum):
        FAST = 111

    class Plain:
        def __init__(self, n):
            self.n = n

    computed, tile, pair, plain = Computed(), Tile(111), Pair(111), Plain(111)

    @triton.jit
    def helper():
        return 111

    choices = Plain(0)
    choices.chosen = helper

    @triton.jit
    def marked():
        return 0

    @triton.constexpr_function
    def n_of(function):
        return function.plain

    marked.n, marked.plain, marked.fn.n, n_of.n = tl.constexpr(111), 111, 111, 111
    marked.next, inside = marked, Plain(marked)
    tl.exp.n, tl.int32.limit, tl.tensor.LIMIT = tl.constexpr(111), 111, 111

    @triton.jit
    def with_default(n: tl.constexpr = N):
        return n

    @functools.cache
    def _memoised():
        return N

    @triton.constexpr_function
    def python_helper():
        return [variables][0].get()

    @triton.constexpr_function
    def reads_variable():
        return int(variables.TILE)

    @dataclasses.dataclass(frozen=True)  # Triton compares a global with a copy of it
    class _Indirect:
        get = staticmethod(_memoised)
        TILE = property(lambda self: os.environ["TILE"])

    @tl.core._aggregate
    class Holder:
        unused: tl.constexpr

        @(lambda f: f if triton.__version__[:3] == "3.5" else triton.constexpr_function(f))
        def __init__(self):
            self.unused = tl.constexpr(0)

        @triton.jit
        def get(self):
            return tl.constexpr(Sizes_.value.N)

    Sizes_ = tl.constexpr(Sizes)
    variables = _Indirect()
"""
# What a kernel stores, and the constexpr argument that it is given.
WAYS = {
    "module": ("cfg.N", "0"),
    "constexpr": ("cfg.CONSTEXPR", "0"),
    "variable_at_import": ("cfg.FROM_VARIABLE", "0"),
    "class_attribute": ("cfg.Sizes.N", "0"),
    "property": ("cfg.computed.n", "0"),
    "instance": ("cfg.plain.n", "0"),
    "enum": ("cfg.Mode.FAST.value", "0"),
    "getattr": ("getattr(cfg, 'N')", "0"),
    "wrapped_object": ("WRAPPED.value.n", "0"),
    "helper": ("cfg.helper()", "0"),
    "helpers_default": ("cfg.with_default()", "0"),
    "python_helper": ("cfg.python_helper()", "0"),
    "variable_in_helper": ("cfg.reads_variable()", "0"),
    "aggregate": ("cfg.Holder().get()", "0"),
    "function_in_an_object": ("ARG.chosen()", "cfg.choices"),
    "closure": ("captured.N", "0"),
    "function_argument": ("ARG()", "cfg.helper"),
    "object_argument": ("ARG.n", "cfg.plain"),
    "class_argument": ("ARG.N", "cfg.Sizes"),
    "dataclass_argument": ("ARG.n", "cfg.tile"),
    "tuple_argument": ("ARG.n", "cfg.pair"),
    "helpers_attribute": ("cfg.marked.n", "0"),
    "arguments_attribute": ("ARG.next.n", "cfg.marked"),
    "inner_functions_attribute": ("ARG.fn.n", "cfg.marked"),
    "attribute_in_python": ("cfg.n_of(ARG)", "cfg.marked"),
    "attribute_in_an_object": ("ARG.n.plain", "cfg.inside"),
    "python_helpers_attribute": ("ARG.n", "cfg.n_of"),
    "attribute_of_tritons_function": ("tl.exp.n", "0"),
    "attribute_of_a_dtype": ("out.dtype.element_ty.limit", "0"),
    "attribute_of_tensors": ("out.LIMIT", "0"),
}
KERNEL = """
    def make(captured):
        @triton.jit
        def by_{name}(out, ARG: tl.constexpr):
            tl.store(out, {value})
        return by_{name}
    stored["{name}"] = constants(make(cfg).warmup(Pointer(tl.int32), {argument}, grid=(1,)))
"""
START = """
    import re, cfg
    no_gpu()
    WRAPPED = tl.constexpr(getattr(cfg, "tile", None))
    stored = {}

    def constants(kernel):
        return re.findall(r"arith.constant (\\S+)", kernel.asm["ttir"])
"""


def test_every_way_to_a_constant_is_seen_and_none_costs_a_needless_compile(project):
    project.write("cfg.py", CFG)
    kernels = [KERNEL.format(name=n, value=v, argument=a) for n, (v, a) in WAYS.items()]
    project.program(START, *kernels, "report(stored)")
    project.env["TILE"] = "111"
    cold = project.run()
    assert (cold.result, cold.warnings) == ({way: ["111"] for way in WAYS}, [])
    project.edit("cfg.py", "variables = _Indirect()", "variables = _Indirect()\nUNRELATED = 1")
    assert project.run().compiles == 0
    project.edit("cfg.py", "111", "222")
    assert project.run(env={"TILE": "222"}).result == {way: ["222"] for way in WAYS}
    reasons = {event["op"].rpartition("by_")[2]: event["reason"] for event in project.events()}
    assert reasons["module"] == "constant main.cfg.N was 111, now 222"
    assert reasons["helper"] == "source of cfg.helper changed"
    assert "variable TILE changed" in reasons["variable_in_helper"]


def test_values_that_compare_or_print_alike_get_their_own_entries(project):
    project.write("cfg.py", "")
    project.program(
        START,
        """
        @triton.jit
        def kernel(out, ARG: tl.constexpr):
            tl.store(out, 1.0)

        for value in (1, 1.0, True, "1", 0.0, -0.0, (1,), (True,), "fp32", tl.float32):
            kernel.device_caches.clear()
            kernel.warmup(Pointer(), value, grid=(1,))
        """,
    )
    assert project.run().compiles == len(project.entries("result")) == 10


def test_a_constant_that_is_reassigned_or_a_source_that_is_replaced_counts_at_once(project):
    project.write("cfg.py", "N = plain = 111")
    project.program(
        START,
        """
        @triton.jit
        def kernel(out, ARG: tl.constexpr):
            tl.store(out, cfg.N)

        def again():
            kernel.device_caches.clear()
            report(constants(kernel.warmup(Pointer(tl.int32), 0, grid=(1,))))

        again()
        cfg.N = 222
        again()
        kernel._unsafe_update_src(kernel.src.replace("cfg.N", "cfg.plain + 222"))
        again()
        cfg.plain = 0
        during_compile.append(lambda: setattr(cfg, "plain", 5))
        again()
        """,
    )
    run = project.run()
    assert run.results == [["111"], ["222"], ["333"], ["222"]]
    assert len(project.entries("result")) == 3
    assert "a constant changed during the compile" in run.warnings[0]


def test_what_cannot_be_described_compiles_each_time_and_is_named(project):
    project.write(
        "cfg.py", "import socket\nclass Plain: n = 1; line = socket.socket()\nplain = Plain()"
    )
    project.program(
        START,
        """
        @triton.jit
        def kernel(out, ARG: tl.constexpr):
            tl.store(out, ARG.n)

        kernel.warmup(Pointer(), cfg.plain, grid=(1,))
        """,
    )
    for run in (project.run(), project.run()):
        assert (run.compiles, len(run.warnings), project.entries("result")) == (1, 1, [])
    assert "cfg.Plain.line" in run.warnings[0]


def test_a_hit_still_notices_a_global_that_changes_under_it(project):
    project.program(
        """
        no_gpu()
        N = tl.constexpr(1)

        @triton.jit
        def kernel(out):
            tl.store(out, N)

        kernel.warmup(Pointer(), grid=(1,))
        N = tl.constexpr(2)
        kernel.warmup(Pointer(), grid=(1,))
        """
    )
    for compiles in (1, 0):
        run = project.run(check=False)
        assert run.compiles == compiles and "Global variable N has changed" in run.stderr


def test_a_local_may_share_its_name_with_a_global_that_has_no_description(project):
    project.program(
        """
        import math, socket
        no_gpu()
        line = socket.socket()

        def largest():
            return line

        @triton.jit
        def kernel(out):
            line = tl.load(out)
            largest = tl.maximum(line, math.pi, propagate_nan=tl.PropagateNan.ALL)
            tl.store(out, largest)

        kernel.warmup(Pointer(), grid=(1,))
        """
    )
    assert (project.run().warnings, len(project.entries("result"))) == ([], 1)


def test_a_name_that_moves_to_another_of_tritons_functions_of_that_name_is_seen(project):
    project.program(
        """
        from triton.language.extra import libdevice
        no_gpu()

        @triton.jit
        def kernel(out):
            tl.store(out, log2(tl.load(out)))

        for log2 in (tl.log2, libdevice.log2, tl.log2):
            kernel.device_caches.clear()
            report("extern_elementwise" in kernel.warmup(Pointer(), grid=(1,)).asm["ttir"])
        """
    )
    run = project.run()
    assert (run.results, run.compiles) == ([False, True, False], 2)
