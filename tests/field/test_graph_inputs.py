"""What torch's keys miss is an input: outside code, switches and the rank."""

import shutil
import sys

import pytest
from field_harness import cold, for_all, only, pytest_generate_tests  # noqa: F401
from harness import TESTS

sys.path.append(str(TESTS / "stale/graphs"))
from graph_routes import HEAD, RANK_ROUTES, ROUTES, program

PLAIN = "without_caches()"


@pytest.fixture
def job(cold):
    def run(route, source, number, *, host="same", warnings=0, **options):
        """Gives the result and the work. torch's folder stays warm unless `host` is new."""
        files, variables = program(route, source, number)
        for name, text in files.items():
            cold.write(name, text)
        options |= {"TORCHINDUCTOR_CACHE_DIR": cold.base / host}
        done = cold.job("import job", **variables, **options)
        assert len(done.warnings) == warnings, done.stderr
        return tuple(done.result)

    return run


def report(cold, code, host="same", **options):
    cold.write("job.py", f"{HEAD}\nimport graph_probe\ngraph_probe.counts.clear()\n{code}")
    return cold.job("import job", TORCHINDUCTOR_CACHE_DIR=cold.base / host, **options)


def follows(job, route, source):
    assert [job(route, source, number)[0] for number in (3, 5)] == [3, 5]
    found, work = job(route, source, 3, host="new")
    assert (found, set(work)) == (
        3,
        {"traces"} if (ROUTES | RANK_ROUTES)[route].is_traced else set(),
    )


@only("inductor")
@pytest.mark.parametrize("route", [*ROUTES, *RANK_ROUTES])
def test_outside_code_is_an_input(job, route):
    follows(job, route, "literal")


@for_all
@only("inductor")
@pytest.mark.parametrize(
    ("route", "source"),
    [
        ("allow_in_graph in a checkpoint", "global"),
        ("pass after autograd", "local import"),
    ],
)
def test_an_edit_gives_the_new_graph(job, route, source):
    follows(job, route, source)


@for_all
@only("inductor")
def test_a_dispatcher_override_is_an_input(job):
    follows(job, "dispatcher override", "variable")


@for_all
@only("inductor")
def test_a_rank_never_gets_the_slice_of_another(job):
    follows(job, "DTensor", "rank")


@only("inductor")
@pytest.mark.parametrize("route", ["backward formula", "lowering", "patched function"])
@pytest.mark.parametrize("source", ["file beside the code", "rank", "rank of a group"])
def test_what_outside_code_reads_is_an_input(job, route, source):
    follows(job, route, source)


@only("inductor")
@pytest.mark.parametrize("route", ["backward formula", "op that only a backward formula calls"])
def test_a_second_checkout_reads_its_own_file(job, cold, route):
    assert job(route, "file beside the code", 3)[0] == 3
    cold.root = shutil.copytree(cold.root, cold.base / "second")
    assert job(route, "file beside the code", 5)[0] == 5
    cold.root = shutil.copytree(cold.root, cold.base / "third")
    assert job(route, "file beside the code", 5, host="new") == (5, {})


@for_all
@only("inductor")
def test_a_stale_graph_in_torchs_folder_does_not_spread(job, cold):
    route = "replacement after autograd"
    job(route, "literal", 3, before=PLAIN)
    assert job(route, "literal", 5, before=PLAIN)[0] == 3, "torch itself is stale"
    assert job(route, "literal", 5)[0] == 5
    # With the pattern gone, nothing tells that torch's graph is stale. It stays on that host.
    job(route, "literal", 3, before=PLAIN, host="old")
    code, other = "graph_probe.report(product())", {"KERNELCACHE_DIR": cold.base / "other"}
    assert report(cold, code, "old", **other).result == [3, {"traces": 1}]
    assert report(cold, code, "new", **other).result[0] == 2


@only("inductor")
def test_a_graph_with_our_proof_is_taken_from_torchs_folder(job, cold):
    route, other = "backward formula", {"KERNELCACHE_DIR": cold.base / "other"}
    job(route, "file beside the code", 3)
    assert job(route, "file beside the code", 3, **other) == (3, {})
    assert job(route, "file beside the code", 3, host="new", **other) == (3, {})
    assert job(route, "file beside the code", 5, KERNELCACHE_DIR=cold.base / "third")[0] == 5


UNFOLLOWED = """
import socket
ALPHA, idle = int(os.environ.get("GIVEN", 2)), socket.socket()  # never connected
lowering.lowerings[aten.mm.default] = lambda x, y: idle and addmm(x, x, y, beta=0, alpha=ALPHA)
graph_probe.report(product())
"""


@only("inductor")
def test_code_that_cannot_be_followed_is_left_to_torchs_own_cache(cold):
    runs = [report(cold, UNFOLLOWED, host) for host in ("same", "same", "new")]
    assert [run.result[1].get("graphs") for run in runs] == [1, None, 1]
    assert "lowerings aten::mm cannot be followed" in runs[0].warnings[0]
    assert cold.entries("result") == []
    assert report(cold, UNFOLLOWED, GIVEN=3).result[0] == 6


ATTENTION = """
from torch.nn.attention import SDPBackend, sdpa_kernel
x = torch.ones(1, 1, 4, 8)
step = torch.compile(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
with sdpa_kernel(SDPBackend.{}):
    step(x)
    with torch.autograd.profiler.profile() as profile:
        step(x)
graph_probe.report(any("flash" in event.name for event in profile.function_events))
"""


@only("inductor")
def test_the_allowed_kinds_of_attention_are_an_input(cold):
    assert report(cold, ATTENTION.format("FLASH_ATTENTION")).result[0]
    assert not report(cold, ATTENTION.format("MATH")).result[0]
    assert "switch flash_sdp_enabled was True, now False" in cold.reasons()


@only("inductor")
def test_what_one_of_inductors_objects_works_out_as_it_runs_is_no_input(cold):
    report(cold, "graph_probe.report(product())")
    asked = "vars(torch._inductor.runtime.benchmarking.benchmarker)['L2_cache_size'] = 1"
    assert report(cold, f"{asked}\ngraph_probe.report(product())", "new").result == [2, {}]


@only("inductor")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("torch.backends.mkldnn.enabled = False", "switch mkldnn_enabled was True, now False"),
        ("torch.set_flush_denormal(True)", "switch flush_denormal was False, now True"),
        ("torch.fx.experimental._config.backed_size_oblivious = True", "backed_size_oblivious"),
        ("lowering.make_fallback(aten.mm, warn=False)", "the lowering of aten.mm.default"),
        ("post_grad.reorder_for_locality = post_grad.remove_assert_ops", "reorder_for_locality"),
        ("compile_fx.view_to_reshape = post_grad.view_to_reshape = id", "view_to_reshape"),
        (
            "(kept := torch.library.Library('aten', 'IMPL')).impl('neg', torch.abs, 'CPU')",
            "aten::neg",
        ),
        ("torch._inductor.utils.GPU_ALIGN_BYTES = 32", "GPU_ALIGN_BYTES"),
        ("post_grad.pass_patterns[2].patterns.clear()", "the set of Inductor's patterns"),
        ("torch._inductor.codegen.cpp.VECTORIZABLE_RTYPES.discard('any')", "VECTORIZABLE_RTYPES"),
        ("torch._inductor.codegen.cpp.CppKernel.newvar_prefix = 'auto  '", "newvar_prefix"),
        ("lowering.clone = torch._refs.clone", "lowering.clone"),
        ("c = torch._inductor.codegen.cpp.CppOverrides; c.sin = vars(c)['cos']", ".sin"),
        ("lowering.clone.__wrapped__.__kwdefaults__['memory_format'] = 1", "lowering.clone"),
        (
            "table = torch._inductor.ir.REDUCTION_COMBINE_FN; table['max'] = table['min']",
            "REDUCTION_COMBINE_FN",
        ),
        (
            "from unittest import mock; lowering.expm1 = mock.create_autospec(lowering.expm1)",
            "lowering.expm1",
        ),
        ("from torch._inductor.kernel.mm import aten_addmm; aten_addmm.name = 'mm'", "aten_addmm"),
        ("torch._inductor.runtime.hints.TRITON_MAX_BLOCK['X'] = 8192", "TRITON_MAX_BLOCK"),
    ],
)
def test_a_change_with_no_outside_code_compiles_again(cold, change, reason):
    report(cold, "graph_probe.report(product())")
    assert report(cold, f"{change}\ngraph_probe.report(product())").result[1]["graphs"] == 1
    assert reason in cold.reasons()
    assert report(cold, "graph_probe.report(product())", "new").result == [2, {}]


BY_ORIGIN = """
class Pass(CustomGraphPass):
    def __call__(self, fx_graph):
        for node in [one for one in fx_graph.nodes if one.target is aten.mm.default]:
            scale_products(fx_graph, 3 if "Three" in str(node.meta[{field!r}]) else 5)
    def uuid(self): return "constant"
config.post_grad_custom_post_pass = Pass()

class {kind}(torch.nn.Module):
    def forward(self, x):
        return torch.mm(x, x)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.{name} = {kind}()
    def forward(self, x):
        return self.{name}(x)
graph_probe.report(torch.compile(Model())(torch.ones(2, 2))[0, 0].item())
"""


@only("inductor")
@pytest.mark.parametrize(
    ("field", "part"),
    [("nn_module_stack", "kind"), ("nn_module_stack", "name"), ("stack_trace", "name")],
)
def test_a_pass_that_goes_by_the_origin_of_a_node_follows_it(cold, field, part):
    def run(word, host):
        names = {"kind": "Layer", "name": "layer", part: word}
        return report(cold, BY_ORIGIN.format(field=field, **names), host).result

    assert [run("Three", "same")[0], run("Five", "same")[0]] == [3, 5]
    assert run("Three", "new") == [3, {}]


@only("inductor")
def test_the_replaced_code_of_one_of_torchs_functions_counts(cold):
    code = """
from torch.nn.functional import softsign
softsign.__code__ = eval(f"lambda input: input * {os.environ['TIMES']}").__code__
graph_probe.report(torch.compile(lambda x: softsign(x))(torch.tensor(1.0)).item())
"""
    assert [report(cold, code, f"host{n}", TIMES=n).result[0] for n in (2, 3)] == [2, 3]


@only("inductor")
def test_a_default_of_one_of_torchs_functions_counts(cold):
    code = """
from torch.nn.functional import hardtanh
hardtanh.__defaults__ = (-1.0, float(os.environ["TOP"]), False)
graph_probe.report(torch.compile(lambda x: hardtanh(x))(torch.tensor(9.0)).item())
"""
    assert [report(cold, code, TOP=top).result[0] for top in (2, 3)] == [2, 3]
    code = """
from torch.signal.windows import exponential
exponential.__kwdefaults__["tau"] = float(os.environ["TAU"])
step = lambda x: x * exponential(3)
graph_probe.report(torch.allclose(torch.compile(step)(torch.ones(3)), step(torch.ones(3))))
"""
    assert [report(cold, code, TAU=tau).result[0] for tau in (2, 3)] == [True, True]


RETAINED = """
x = torch.ones(4, 4, requires_grad=True)
y = torch.compile(lambda x: {0}(x @ x).sin() @ x)(x).sum()
for is_kept in (keeps := eval(os.environ['KEEPS'])):
    y.backward(retain_graph=is_kept)
each, = torch.autograd.grad(((x @ x).sin() @ x).sum(), x)
graph_probe.report(torch.allclose(x.grad, each * len(keeps)))
"""


@for_all
@only("inductor")
@pytest.mark.parametrize("inner", ["", pytest.param("same", marks=pytest.mark.slow)])
def test_a_later_job_may_keep_the_graph_for_a_second_backward_pass(cold, inner):
    """With `same`, AOTAutograd traces in each process, and only Inductor's graphs are stored."""
    code = "same = torch.compiler.allow_in_graph(lambda x: x)" + RETAINED.format(inner)
    assert report(cold, code, KEEPS=[False]).result[0]
    is_right, work = report(cold, code, "new", KEEPS=[True, False]).result
    assert is_right and work.get("graphs", 0) == bool(inner), cold.reasons()


AROUND_BACKWARD = """
x = torch.ones(2, 2, requires_grad=True)
y = torch.compile(lambda x: x @ x)(x)
with config.patch(nan_asserts="CHECKED" in os.environ):
    try:
        graph_probe.report(y.backward(torch.full((2, 2), float("nan"))) or "passed")
    except AssertionError:
        graph_probe.report("caught")
"""


@only("inductor")
def test_an_option_of_one_jobs_backward_pass_does_not_reach_another_job(cold):
    assert report(cold, AROUND_BACKWARD, CHECKED=1).result[0] == "caught"
    assert report(cold, AROUND_BACKWARD, "new").result[0] == "passed"
    assert report(cold, AROUND_BACKWARD, "new", CHECKED=1).result[0] == "caught"


LATE = """
from unittest.mock import patch
def swap(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        node.args = node.args[::-1]
old = lowering.lowerings[aten.mm.default]
changes = [
    config.patch(post_grad_custom_post_pass=swap),
    patch.dict(lowering.lowerings, {aten.mm.default: lambda a, b: old(b, a)}),
]
found = []
for function, change in zip([lambda a, b: a @ b, lambda a, b: b @ a], changes):
    a, b = (torch.arange(n, n + 4.0).view(2, 2).requires_grad_() for n in (1, 4))
    y = torch.compile(function)(a, b)
    with change if "CHANGED" in os.environ else config.patch():
        y.backward(torch.tensor([[1.0, 2], [3, 5]]))
    found.append(a.grad.tolist())
graph_probe.report(found)
"""


@for_all
@only("inductor")
@pytest.mark.slow
def test_a_change_between_a_stored_forward_pass_and_its_backward_pass_counts(cold):
    """Each change swaps the factors of the backward pass's products."""
    usual = [[[14, 20], [37, 53]], [[22, 38], [26, 45]]]
    assert report(cold, LATE).result[0] == usual
    assert report(cold, LATE, "new").result == [usual, {}]
    swapped = [[[22, 38], [26, 45]], [[14, 20], [37, 53]]]
    assert report(cold, LATE, "new", CHANGED=1).result[0] == swapped


FOLDED = """
@torch.library.custom_op("mylib::scaled", mutates_args=(), tags=(torch.Tag.pointwise,))
def scaled(x: torch.Tensor) -> torch.Tensor: return x * {}
scaled.register_fake(torch.empty_like)
graph_probe.report(forward(lambda x: x @ scaled(torch.ones(2, 2))))
"""


@only("inductor")
def test_a_custom_kernel_that_runs_in_the_compile_is_not_stale(cold):
    assert [report(cold, FOLDED.format(n)).result[0] for n in (2, 3)] == [4, 6]


@only("inductor")
def test_verify_finds_a_stale_trace(job, cold):
    verify = {"KERNELCACHE_VERIFY": 1}
    job("backward formula", "literal", 3)
    assert job("backward formula", "literal", 3, **verify) == (3, {"traces": 1})
    assert "verified" in cold.reasons()
    # As if we did not know that the rank shapes a DTensor's trace.
    blind = """
from kernelcache._adapters.inductor.beyond_key import traced
traced.outside_code = lambda *_: {}
from torch._functorch._aot_autograd import autograd_cache
autograd_cache.check_node_safe = lambda node: None
autograd_cache.AOTAutogradCachePickler.get_hash = lambda *_: "constant"
"""
    job("DTensor", "", 3, before=blind)
    assert job("DTensor", "", 5, before=blind)[0] == 3
    assert job("DTensor", "", 5, before=blind, warnings=1, **verify)[0] == 5


@only("inductor")
@pytest.mark.parametrize("is_bundled", [False, True], ids=["graph", "inside autograd's entry"])
def test_verify_finds_a_stale_graph_of_outside_code(cold, is_bundled):
    def run(number, **more):
        code = f"""
torch._functorch.config.bundled_autograd_cache = {is_bundled}
lowering.lowerings[aten.mm.default] = lambda x, y: addmm(x, x, y, beta=0, alpha={number} / 2)
graph_probe.report(product())
"""
        done = report(cold, code, before=blind, **more)
        return done.result[0], len(done.warnings)

    # As if we could not see what the lowering does.
    blind = """
from kernelcache._adapters.inductor.beyond_key import process, references
process._scanned = references.outline = lambda *_, **__: "constant"
"""
    assert [run(3), run(3, KERNELCACHE_VERIFY=1)] == [(3, 0), (3, 0)]
    assert "verified" in cold.reasons()
    assert [run(5), run(5, KERNELCACHE_VERIFY=1), run(5)] == [(3, 0), (5, 1), (5, 0)]


GLOO = """
import datetime, faulthandler, torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

faulthandler.dump_traceback_later(80)  # says where a rank hangs
rank, wait = int(os.environ["AS"]), datetime.timedelta(seconds=90)
store = dist.FileStore(os.environ["MEETING"], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=wait)

def leave():
    # Gloo's threads may still want the GIL, so they are stopped before the process ends.
    dist.barrier()
    dist.destroy_process_group()
"""
DDP = """
layer = torch.nn.Linear(2, 2, bias=False)
torch.nn.init.ones_(layer.weight)
model = torch.compile(torch.nn.parallel.DistributedDataParallel(layer))
model(torch.full((2, 2), rank + 1.0)).backward(torch.ones(2, 2))
graph_probe.report(layer.weight.grad[0, 0].item())
"""
# With this option the ranks agree, while tracing, on what the backward pass keeps.
TALKING = """
graph_probe.avoid_gloos_deadlock()
torch._functorch.config._sync_decision_cross_ranks = True
torch._functorch.config.activation_memory_budget = 0.5
other = torch.ones(2, 2)
graph_probe.report(gradient(lambda x: x @ collectives.all_reduce(other @ other, "sum", dist.group.WORLD)))
"""  # noqa: E501
TALKING_PASS = """
class Pass(CustomGraphPass):
    def __call__(self, fx_graph):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            dist.barrier()
    def uuid(self): return "constant"
config.post_grad_custom_post_pass = Pass()
graph_probe.report(product())
"""


@pytest.fixture
def ranks(cold):
    def run(code, *hosts, **env):
        """Each host has its own cache, and its own folder of torch's."""
        cold.write("job.py", f"{HEAD}{GLOO}import graph_probe\ngraph_probe.counts.clear()\n{code}")
        meeting = cold.base / f"meeting {len(cold.started)}"
        started = [
            cold.fork(
                "import job; job.leave()",
                **{"AS": rank, "MEETING": meeting, "GLOO_SOCKET_IFNAME": "lo", **env},
                KERNELCACHE_DIR=cold.base / host,
                TORCHINDUCTOR_CACHE_DIR=cold.base / f"torch-{host}",
            )
            for rank, host in enumerate(hosts)
        ]
        try:
            runs = [one.finish(check=False, timeout=200) for one in started]
        except AssertionError:
            pytest.fail("\n".join(["a rank hangs", *(one.so_far().stderr for one in started)]))
        assert not any(run.status for run in runs), "\n".join(run.stderr for run in runs)
        return [run.result for run in runs]

    return run


@for_all
@only("inductor")
def test_plain_ddp_shares_one_ranks_bundle(ranks, cold):
    assert [found for found, _ in ranks(DDP, "a", "b")] == [3, 3]
    assert ranks(DDP, "a", "new")[0] == [3, {}]
    cold.cli("bundle", "a.kcb", env={"KERNELCACHE_DIR": cold.base / "a"})
    assert ranks(DDP, "c", "d", KERNELCACHE_READ_ONLY=cold.root / "a.kcb") == [[3, {}]] * 2


@for_all
@only("inductor")
@pytest.mark.parametrize(
    ("code", "redone"), [(TALKING, "traces"), (TALKING_PASS, "graphs")], ids=["trace", "pass"]
)
def test_warm_and_cold_ranks_that_talk_in_a_compile_do_not_hang(ranks, code, redone):
    first = ranks(code, "a", "b")
    mixed = ranks(code, "a", "new")
    assert [found for found, _ in mixed] == [found for found, _ in first]
    assert [work[redone] for _, work in mixed] == [1, 1]


@only("inductor")
def test_a_graph_with_a_collective_is_kept_for_each_rank(ranks):
    code = """
step = lambda x: collectives.all_reduce(x @ x, "sum", dist.group.WORLD)
graph_probe.report(forward(step))
"""
    ranks(code, "a", "b")
    assert ranks(code, "a", "b") == [[4, {}]] * 2
    assert ranks(code, "b", "a") == [[4, {"traces": 1, "graphs": 1}]] * 2


@only("inductor")
def test_with_a_debugger_outside_code_still_runs(job):
    route, attach = "pass after autograd", "sys.settrace(lambda *_: None)"
    job(route, "literal", 3)
    assert job(route, "literal", 3, before=attach) == (3, {"traces": 1, "graphs": 1})


@only("inductor")
def test_an_op_that_is_said_to_have_side_effects_is_no_longer_dropped(cold):
    code = """
seen = []
@torch.library.custom_op("mylib::log", mutates_args=())
def log(x: torch.Tensor) -> None: seen.append(1)
log.register_fake(lambda x: None)
if os.environ["KEEP"] == "1":
    torch.fx.node.has_side_effect(torch.ops.mylib.log.default)
forward(lambda x: (torch.ops.mylib.log.default(x), x @ x)[1])
graph_probe.report(seen)
"""
    found = [report(cold, code, f"host{n}", KEEP=keep).result for n, keep in enumerate("011")]
    assert [seen for seen, _ in found] == [[], [1], [1]] and found[2][1] == {}
