"""What users do with a stored trace. Run it with the names of some stories, or with none.

Each `run` is a new process. tests/adapters/test_dynamo.py runs this.
"""

import functools
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

import forks

HEAD = "import os, sys, torch\nfrom torch import nn\ntorch.manual_seed(0)\nx = torch.ones(2, 2)\n"
BLOCK = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.scale = nn.Linear(2, 2), 2

        def forward(self, x):
            return self.linear(x) * self.scale

    block = Block()
    step = torch.compile(block)
"""
STEP = """
    step(x).sum().backward()
    RESULT = block.linear.weight.grad.tolist()
"""
# The slow ones run only if they are named.
STORIES, SLOW = {}, {}


def story(function):
    STORIES[function.__name__] = function


def slow_story(function):
    SLOW[function.__name__] = function


def run(base, *parts, **settings):
    folder = Path(tempfile.mkdtemp(dir=base))
    (folder / "main.py").write_text(HEAD + "".join(map(textwrap.dedent, parts)))
    done = forks.in_a_fork(functools.partial(forks.run_main, folder), base / "cache", **settings)
    assert not done.error, done.error
    assert not done.warnings or settings, done.warnings
    done.reasons = [reason for _, _, reason in done.events if reason]
    return done


def twice(run, *parts):
    """Returns the second run, which must give what the first gave."""
    cold, warm = run(*parts), run(*parts)
    assert cold.traced and warm.result == cold.result, (cold, warm)
    return warm


def skips(run, *parts):
    warm = twice(run, *parts)
    assert warm.traced == 0, warm.events
    return warm.result


@story
def a_loop_over_a_set_is_traced_unless_it_is_sorted(run):
    code = """
        NAMES = {"q", "kk", "vvv"}
        RESULT = sorted(torch.compile(lambda x: (x @ x, [len(n) for n in %s]))(x)[1])
    """
    for loop in ("NAMES", "NAMES - {'q'}", "list(NAMES)", "[*{'a', 'bb', 'ccc'}]"):
        assert "goes through a set" in str(twice(run, code % loop).reasons), loop
    assert skips(run, code % "sorted(NAMES) if n in NAMES") == [1, 2, 3]


@story
def the_range_of_a_dynamic_size_counts(run):
    code = """
        from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
        torch._dynamo.mark_dynamic(x := torch.ones(4, 2), 0, min=3, max=%d)
        RESULT = torch.compile(lambda x: (x @ x.t(), is_known(x.shape[0] <= 8)))(x)[1]
    """
    assert (skips(run, code % 8), run(code % 16).result) == (True, False)


@story
def a_tensor_that_is_marked_as_a_buffer_differs(run):
    code = "RESULT = torch.compile(lambda x: (x @ x, isinstance(x, nn.Buffer)))(%s)[1]"
    assert (skips(run, code % "x"), run(code % "nn.Buffer(x)").result) == (False, True)


@story
def training_skips_its_trace_and_an_edit_is_named(run):
    assert skips(run, BLOCK, STEP) == [[4, 4], [4, 4]]
    assert run("\n\n# The lines have moved.\n", BLOCK, STEP).traced == 0
    edited = run(BLOCK.replace("* self", "/ self"), STEP)
    assert (edited.result, edited.reasons) == ([[1, 1], [1, 1]], ["Block.forward changed"])
    assert run(BLOCK, STEP).traced == 0


@story
def guards_still_work_after_a_hit(run):
    later = """
        with torch.no_grad():
            first = step(x)
            if os.environ.get("LATER"):
                block.scale = 4
                RESULT = [torch.equal(step(x), first * 2), list(step(torch.ones(3, 2)).shape)]
            else:
                RESULT = None
    """
    run(BLOCK, later)
    warm = run("os.environ['LATER'] = '1'", BLOCK, later)
    assert (warm.result, warm.traced) == ([True, [3, 2]], 2)


@story
def shape_guards_choose_among_stored_traces(run):
    program = """
        step = torch.compile(lambda x: x * (2 if x.shape[0] > 4 else 3), dynamic=True)
        RESULT = [step(torch.ones(rows)).sum().item() for rows in ROWS]
    """
    assert run("ROWS = [5]", program).result == [10]
    warm = run("ROWS = [7, 9]", program)
    assert (warm.result, warm.traced) == ([14, 18], 0)
    warm = run("ROWS = [3, 6]", program)
    assert (warm.result, warm.traced) == ([9, 12], 1)


@story
def graph_breaks_and_side_effects_are_kept(run):
    program = """
        log = []

        def make(scale):
            def step(x):
                log.append("before")
                x = x * scale
                torch._dynamo.graph_break()
                log.append("after")
                return x * scale, lambda: sys._getframe().f_code.co_filename
            return step

        result, where = torch.compile(make(3))(x)
        RESULT = [result.sum().item(), log, where() == sys._getframe().f_code.co_filename]
    """
    assert skips(run, program) == [36, ["before", "after"], True]


@story
def a_named_tuple_that_is_returned_has_the_live_class(run):
    program = """
        Pair = Old = __import__("collections").namedtuple("Pair", "a b")
        if IS_REPLACED:
            Pair = __import__("collections").namedtuple("Pair", "a b")
        pair = torch.compile(lambda x: Old(x * 2, 3))(x)
        RESULT = [type(pair) is Old, pair.b]
    """
    assert skips(run, "IS_REPLACED = False", program) == [True, 3]
    assert run("IS_REPLACED = True", program).result == [True, 3]


@story
def a_whole_training_step_works(run):
    program = """
        optimizer = torch.optim.SGD(block.parameters(), lr=0.5)

        @torch.compile
        def train(x):
            block(x).sum().backward()
            optimizer.step()

        train(x)
        RESULT = block.linear.weight.tolist()
    """
    warm = twice(run, BLOCK, program)
    assert warm.events[0][:2] == ["tracing of train", "disk_hit"], warm.events
    assert not any("kernelcache" in op or "hooked" in op for op, _, _ in warm.events)


@story
def checkpoints_and_custom_ops_skip_their_trace(run):
    program = """
        from torch.utils.checkpoint import checkpoint

        @torch.library.custom_op("story::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        double.register_fake(lambda x: torch.empty_like(x))
        step = torch.compile(lambda x: checkpoint(block, double(x), use_reentrant=False))
    """
    assert skips(run, BLOCK, program, STEP) == [[8, 8], [8, 8]]


@story
def an_autograd_function_skips_its_trace_until_its_backward_pass_changes(run):
    program = """
        class Steep(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)

            @staticmethod
            def backward(context, gradient):
                return gradient * 3

        torch.compile(lambda x: Steep.apply(x))(x.requires_grad_()).sum().backward()
        RESULT = x.grad.sum().item()
    """
    assert skips(run, program) == 12
    edited = run(program.replace("* 3", "* 5"))
    assert (edited.result, edited.reasons) == (20, ["Steep.backward changed"])


@slow_story
def a_stored_backward_pass_can_run_twice(run):
    program = """
        torch._inductor.config.fallback_by_default = False  # only generated code writes in place
        torch._inductor.config.cpp.simdlen = 1
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
        result = torch.compile(model)(x)
        for keeps in KEEPS:
            model.zero_grad()
            result.backward(x, retain_graph=keeps)
        RESULT = [one.grad.tolist() for one in model.parameters()]
    """
    cold, warm = run("KEEPS = [False]", program), run("KEEPS = [True, False]", program)
    assert (warm.result, warm.traced) == (cold.result, 0)


@slow_story
def sdpa_kernel_still_chooses_the_kernel(run):
    program = """
        from torch.nn.attention import SDPBackend, sdpa_kernel

        @torch.compile
        def attend(q):
            with sdpa_kernel(getattr(SDPBackend, NAME)):
                return nn.functional.scaled_dot_product_attention(q, q, q)

        attend(q := torch.ones(1, 1, 4, 8))
        with torch.profiler.profile() as profile:
            attend(q)
        is_flash = any("flash" in event.name for event in profile.events())
        RESULT = [is_flash, torch.backends.cuda.flash_sdp_enabled()]
    """
    assert skips(run, "NAME = 'MATH'", program) == [False, True]
    assert skips(run, "NAME = 'FLASH_ATTENTION'", program) == [True, True]
    without_flash = "NAME = 'MATH'; torch.backends.cuda.enable_flash_sdp(False)"
    assert skips(run, without_flash, program) == [False, False]


@story
def ddp_skips_a_graph_of_one_bucket_and_the_rank_counts(run):
    program = """
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=RANK, world_size=2, store=FakeStore())
        step = torch.compile(nn.parallel.DistributedDataParallel(block, init_sync=False))
        with step.no_sync():
            step(x).sum().backward()
        RESULT = torch.compile(lambda x: x * (2 + dist.get_rank()))(x).sum().item()
    """
    assert run("RANK = 0", BLOCK, program).result == 8
    other = run("RANK = 1", BLOCK, program)
    assert other.result == 12 and ["tracing of Block.forward", "disk_hit", ""] in other.events
    assert other.reasons[-1].endswith("get_rank() was 0, now 1"), other.events


@story
def a_mega_cache_of_a_warm_start_is_whole(run):
    saved = "RESULT = len(torch.compiler.save_cache_artifacts()[1].aot_autograd_artifacts)"
    clean = "torch.compiler._cache.CacheArtifactManager.clear()"
    assert skips(run, clean, BLOCK, STEP, saved) == 1


@story
def verify_traces_again_and_finds_a_stale_trace(run):
    program = """
        if "BLIND" in os.environ:  # as if we had overlooked what the edit changes
            from kernelcache._adapters.dynamo.loading import Loader
            Loader.check_facts = lambda self: None
        RESULT = torch.compile(lambda x: x * SCALE)(x).sum().item()
    """
    run("SCALE = 2", program)
    checked = run("SCALE = 2", program, verify=True)
    assert (checked.traced, checked.reasons, checked.warnings) == (1, ["verified"], [])
    assert run("SCALE = 3; os.environ['BLIND'] = ''", program).result == 8
    checked = run("SCALE = 3; os.environ['BLIND'] = ''", program, verify=True)
    assert checked.result == 12 and "found a mismatch" in checked.warnings[0]


@story
def what_cannot_be_described_is_traced_with_a_reason(run):
    program = """
        @torch.compiler.assume_constant_result
        def scale():
            return 3

        RESULT = torch.compile(lambda x: x * scale())(x).sum().item()
    """
    warm = twice(run, program)
    assert warm.traced == 1 and "assume_constant_result" in warm.reasons[0], warm.events
    traced = run("sys.settrace(lambda *_: None)", BLOCK, STEP)
    assert traced.reasons == ["a debugger or coverage is attached"], traced.events


@story
def no_secret_is_stored(run):
    program = """
        os.environ["MY_TOKEN"] = "".join(reversed("terces-a-si-siht"))
        step = torch.compile(lambda x: x * len(os.environ["MY_TOKEN"]))
        RESULT = step(x).sum().item()
    """
    assert "MY_TOKEN" in twice(run, program).reasons[0]


FLEX = """
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._inductor.config.fallback_by_default = False  # this op has only generated code
    torch._inductor.config.cpp.vec_isa_ok = True
    SCALE, slopes = 2, torch.tensor([1.0, 3.0])

    def score_mod(score, batch, head, row, column):
        return score * SCALE + slopes[head] * (column % 2)

    def within(width):
        return lambda batch, head, row, column: (column <= row) & (row - column < width)

    (q, k, v), mask_mod = torch.randn(3, 1, 2, 128, 16).unbind(), within(5)
    q, k, v = q.clone(), k.clone(), v.clone()
    mask = create_block_mask(mask_mod, None, None, 128, 128, device="cpu")
    found = torch.compile(flex_attention)(q, k, v, score_mod=score_mod, block_mask=mask)

    at = 0, torch.arange(2)[:, None, None], torch.arange(128)[:, None], torch.arange(128)
    scores = score_mod(q @ k.mT / 4, *at).masked_fill(~mask_mod(*at), -torch.inf)
    RESULT = torch.allclose(found, scores.softmax(-1) @ v, atol=1e-4)
"""


@slow_story
def flex_attention_follows_its_functions(run):
    assert skips(run, FLEX) is True
    new_values = run(FLEX.replace("[1.0, 3.0]", "[4.0, 0.0]"))
    assert (new_values.result, new_values.traced) == (True, 0), new_values
    for old, new in [
        ("+ slopes", "- slopes"),
        ("= 2, ", "= 3, "),
        ("column <= row", "column >= row"),
        ("within(5)", "within(9)"),
    ]:
        # Each edit needs a new kernel, whose build would take ten seconds.
        body = textwrap.indent(FLEX.replace(old, new), "    ")
        program = f"try:{body}\nexcept Exception as error: RESULT = type(error).__name__"
        edited = run(program, on_compile="error")
        assert edited.result == "CompileForbidden" and edited.events[0][1] == "traced", edited


@story
def a_handler_in_a_table_of_dynamos_is_not_skipped(run):
    handler = """
        from torch._dynamo.variables import TorchInGraphFunctionVariable as Variable
        Variable._get_handlers()[torch.sin] = lambda self, tx, value: value
    """
    call = "RESULT = torch.compile(lambda x: torch.sin(x) * 2)(x).sum().item()"
    assert not twice(run, call).traced
    patched = run(handler, call)
    assert patched.result == 8, patched
    swap = """
        from torch._dynamo.symbolic_convert import compare_op_handlers as handlers
        handlers["<"] = handlers[">"]
    """
    call = "RESULT = torch.compile(lambda x: (x < 2) * 1)(x).sum().item()"
    assert (twice(run, call).result, run(swap, call).traced) == (4, 1)
    other = """
        from torch._dynamo.variables.tensor import supported_tensor_comparison_op_values as known
        known.clear()
    """
    assert run(other, call).traced


def main(names):
    failed = False
    with tempfile.TemporaryDirectory() as base:
        forks.warm_up(base)
        for name in names or STORIES:
            (folder := Path(base, name)).mkdir()
            try:
                (STORIES | SLOW)[name](functools.partial(run, folder))
            except AssertionError:
                failed = True
                traceback.print_exc()
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
