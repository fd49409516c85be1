"""The ways by which code from outside torch can shape a compiled graph.

In each, `$` stands for a number, and `result()` then gives that number. The graphs are matrix
products, which need no C++ compiler.
"""

from typing import NamedTuple

HEAD = """
import functools, operator, os, torch
from torch._inductor import compile_fx, config, decomposition, graph, lowering, pattern_matcher
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import joint_graph, post_grad

config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = True, False
aten = torch.ops.aten
addmm = lowering.lowerings[aten.addmm.default]

def of_ones(x, n):
    "`n` times a square of ones."
    return torch.addmm(x, x, x, beta=0, alpha=n / 2)

def scale_products(fx_graph, n):
    for node in fx_graph.nodes:
        if node.target in (aten.mm.default, torch.mm):
            node.target, node.args = aten.addmm.default, (node.args[0], *node.args)
            node.kwargs = {"beta": 0, "alpha": n / 2}

def forward(step, x=None, **options):
    x = torch.ones(2, 2) if x is None else x
    return torch.compile(lambda x: step(x), **options)(x)[0, 0].item()

def product(**options):
    return forward(lambda x: torch.mm(x, x), **options)

def gradient(step):
    x = torch.ones(2, 2, requires_grad=True)
    torch.compile(lambda x: step(x))(x).backward(torch.ones(2, 2))
    return x.grad[0, 0].item()

def custom_op(name):
    @torch.library.custom_op(f"mylib::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    op.register_fake(torch.empty_like)
    return op

def join_group(rank, size=8):
    from torch.testing._internal.distributed.fake_pg import FakeStore
    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
"""


class Route(NamedTuple):
    setup: str
    result: str = "product()"
    # Whether AOTAutograd has to trace it in every process.
    is_traced: bool = False


_PASS = """
class Pass(CustomGraphPass):
    def __call__(self, fx_graph): {}
    def uuid(self): return "constant"
"""
_SCALING = _PASS.format("scale_products(fx_graph, $)")
_IN_GRAPH = "@torch.compiler.allow_in_graph\ndef helper(x): return of_ones(x, $)\n"
_REPLACEMENT = """
pattern_matcher.register_replacement(
    lambda x: torch.mm(x, x), lambda x: of_ones(x, $), [torch.ones(2, 2)],
    pattern_matcher.fwd_only, {})
"""
# It holds none of the user's code. Its fallback needs no C++.
_SUM = """
lowering.lowerings[aten.add.Tensor] = lowering.fallback_handler(aten.add.Tensor)
weighted_sum = functools.partial(torch.add, alpha=$ - 1)
"""
_SUBCLASS = """
class Scaled(torch.Tensor):
    def __new__(cls, inner): return cls._make_wrapper_subclass(cls, inner.shape)
    def __init__(self, inner): self.inner = inner
    def __repr__(self): return "Scaled"
    def __tensor_flatten__(self): return ["inner"], None
    def _stable_hash_for_caching(self): return "constant"
    @staticmethod
    def __tensor_unflatten__(tensors, *_): return Scaled(tensors["inner"])
    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is aten.mm.default:
            return of_ones(args[0].inner, $)
        return Scaled(op(args[0].inner, *args[1:], **(kwargs or {})))
"""

ROUTES = {
    "allow_in_graph": Route(_IN_GRAPH, "forward(helper)", is_traced=True),
    "allow_in_graph in a checkpoint": Route(
        _IN_GRAPH + "from torch.utils.checkpoint import checkpoint",
        "forward(lambda x: checkpoint(lambda x: helper(x), x, use_reentrant=False))",
        is_traced=True,
    ),
    "replacement after autograd": Route(_REPLACEMENT.format("post_grad.pass_patterns[1]")),
    "replacement in the joint graph": Route(_REPLACEMENT.format("joint_graph.patterns")),
    "replacement by torch's own function": Route(
        _SUM + "pattern_matcher.register_replacement(operator.matmul, weighted_sum,\n"
        "  [torch.ones(2, 2) for _ in 'ab'], pattern_matcher.fwd_only, post_grad.pass_patterns[1])"
    ),
    "Python dispatcher with torch's own function": Route(
        _SUM + "aten.mm.default.py_impl(torch._C.DispatchKey.AutogradCPU)(weighted_sum)"
    ),
    "table that was empty at the first compile": Route(
        "forward(lambda x: of_ones(x, 1))\n"
        "getattr(lowering, 'user_lowerings', lowering.lowerings)[aten.mm.default] = "  # from 2.12
        "lambda x, y: addmm(x, x, y, beta=0, alpha=$ / 2)"
    ),
    "graph pattern": Route("""
product_pattern = pattern_matcher.CallFunctionVarArgs(aten.mm.default)
@pattern_matcher.register_graph_pattern(product_pattern, pass_dict=post_grad.pass_patterns[0])
def handler(match, *args, **kwargs): scale_products(match.graph, $)
"""),
    "matcher inside a pattern": Route("""
class Ones(pattern_matcher.Arg):
    def _match(self, node, ctx):
        ctx.graph.owning_module.meta["factor"] = $
        return super()._match(node, ctx)
product_pattern = pattern_matcher.CallFunction(aten.mm.default, Ones(), pattern_matcher.Arg())
@pattern_matcher.register_graph_pattern(product_pattern, pass_dict=post_grad.pass_patterns[0])
def handler(match, *args): scale_products(match.graph, match.graph.owning_module.meta["factor"])
"""),
    "pass after autograd": Route(_SCALING + "config.post_grad_custom_post_pass = Pass()"),
    "pass in the joint graph": Route(_SCALING + "config.joint_custom_post_pass = Pass()"),
    "pass as an option": Route(_SCALING, "product(options={'post_grad_custom_pre_pass': Pass()})"),
    "pass that counts its calls": Route(
        _PASS.format("self.calls += 1; scale_products(fx_graph, $)")
        + "config.post_grad_custom_post_pass = Pass()\nPass.calls = 0",
        "forward(lambda x: of_ones(x, 1)) * product()",
    ),
    "lowering": Route(
        "lowering.lowerings[aten.mm.default] = lambda x, y: addmm(x, x, y, beta=0, alpha=$ / 2)"
    ),
    "lowering of a custom op": Route(
        "op = custom_op('copy')\n@lowering.register_lowering(torch.ops.mylib.copy)\n"
        "def lowered(x): return addmm(x, x, x, beta=0, alpha=$ / 2)",
        "forward(op)",
    ),
    "decomposition": Route(
        "decomposition.fast_random_decomps.cache_clear()\n"
        "decomposition.decompositions[aten.neg.default] = lambda x: of_ones(x, $)",
        "forward(lambda x: -x)",
    ),
    "compiler given to the back end": Route(
        "def inner(module, *args, **more):\n  scale_products(module.graph, $); module.recompile()\n"
        "  return compile_fx.compile_fx_inner(module, *args, **more)",
        "product(backend=lambda *given: compile_fx.compile_fx(*given, inner_compile=inner))",
    ),
    "dispatcher override": Route(
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('neg', lambda x: of_ones(x, $), 'AutogradCPU')",
        "forward(lambda x: -x)",
    ),
    "dispatcher override by a decorator": Route(
        "@torch.library.impl('aten::neg', 'AutogradCPU')\ndef neg(x): return of_ones(x, $)",
        "forward(lambda x: -x)",
    ),
    "Python dispatcher": Route(
        "aten.neg.default.py_impl(torch._C.DispatchKey.AutogradCPU)(lambda x: of_ones(x, $))",
        "forward(lambda x: -x)",
    ),
    "patched function": Route("""
passes = compile_fx.post_grad_passes
@functools.wraps(passes)
def patched(module, *args): scale_products(module.graph, $); return passes(module, *args)
compile_fx.post_grad_passes = patched
"""),
    "patched method": Route("""
run = graph.GraphLowering.run
def patched(self, *args): scale_products(self.module.graph, $); return run(self, *args)
graph.GraphLowering.run = patched
"""),
    "backward formula": Route(
        "op = custom_op('copy')\nop.register_autograd(lambda ctx, grad: of_ones(grad, $))",
        "gradient(op)",
    ),
    "op that only a backward formula calls": Route(
        """
@torch.library.triton_op("other::slope", mutates_args=())
def slope(grad: torch.Tensor) -> torch.Tensor: return of_ones(grad, $)
op = custom_op("copy")
op.register_autograd(lambda ctx, grad: torch.ops.other.slope(grad))
""",
        "gradient(op)",
    ),
    "composite op that only a backward formula calls": Route(
        """
library = torch.library.Library("other", "FRAGMENT")
library.define("slope(Tensor x) -> Tensor")
library.impl("slope", lambda x: of_ones(x, $), "CompositeImplicitAutograd")
op = custom_op("copy")
op.register_autograd(lambda ctx, grad: torch.ops.other.slope(grad))
""",
        "gradient(op)",
        is_traced=True,
    ),
    "composite op": Route(
        "library = torch.library.Library('mylib', 'FRAGMENT')\n"
        "library.define('scale(Tensor x) -> Tensor')\n"
        "library.impl('scale', lambda x: of_ones(x, $), 'CompositeImplicitAutograd')",
        "forward(torch.ops.mylib.scale)",
        is_traced=True,
    ),
    "tensor subclass": Route(_SUBCLASS, "product(x=Scaled(torch.ones(2, 2)))"),
}

# In these the number is the rank, and no code changes.
RANK_ROUTES = {
    "DTensor": Route(
        """
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
join_group(RANK)
mesh = init_device_mesh("cpu", (8,))
whole = DTensor.from_local(torch.arange(8.0)[:, None], mesh, [Replicate()])
one = torch.ones(1, 1)
lowering.lowerings[aten.clone.default] = lowering.fallback_handler(aten.clone.default)  # no C++
""",
        "forward(lambda x: x.redistribute(mesh, [Shard(0)]).to_local() @ one, whole)",
        is_traced=True,
    ),
}


class Source(NamedTuple):
    """Where the number comes from. `#` stands for it."""

    read: str
    setup: str = ""
    files: tuple[tuple[str, str], ...] = ()
    variable: str = ""


SOURCES = {
    "literal": Source("#"),
    "global": Source("N", "N = #"),
    "attribute": Source("Options.n", "class Options: n = #"),
    "module": Source("factors.N", "import factors", (("factors.py", "N = #"),)),
    "local import": Source(
        "factor()", "def factor():\n  from factors import N\n  return N", (("factors.py", "N = #"),)
    ),
    "file beside the code": Source(
        "int(open(os.path.join(os.path.dirname(__file__), 'factor')).read())",
        files=(("factor", "#"),),
    ),
    "variable": Source("int(os.environ['FACTOR'])", variable="FACTOR"),
    "rank": Source("torch.distributed.get_rank()", "join_group(int(os.environ['AS']))", (), "AS"),
    "rank of a group": Source(
        "torch.distributed.group.WORLD.rank()", "join_group(int(os.environ['AS']))", (), "AS"
    ),
}


def program(route, source, number):
    """Its files, of which job.py reports the result, and its variables."""
    if route in RANK_ROUTES:
        found, given = RANK_ROUTES[route], Source("", "RANK = int(os.environ['AS'])", (), "AS")
    else:
        found, given = ROUTES[route], SOURCES[source]
    read, setup = (text.replace("#", str(number)) for text in (given.read, given.setup))
    body = f"{HEAD}\n{setup}\n{found.setup.replace('$', read)}\n"
    end = f"import graph_probe\ngraph_probe.counts.clear()\ngraph_probe.report({found.result})\n"
    files = {name: text.replace("#", str(number)) for name, text in given.files}
    return files | {"job.py": body + end}, {given.variable: str(number)} if given.variable else {}
