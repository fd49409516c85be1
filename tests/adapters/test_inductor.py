"""torch.compile in whole processes: a real model, and the tuning of Triton kernels."""

import pytest
from harness import TESTS, needs

pytestmark = needs("torch")

LLAMA = """
    import os, torch, graph_probe
    from transformers import LlamaConfig, LlamaForCausalLM

    graph_probe.count_inductor(), graph_probe.count_dynamo()
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=2)
    config = LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False, hidden_act="silu")
    model, ids = LlamaForCausalLM(config), torch.randint(64, (2, 8))
    loss = torch.compile(model)(input_ids=ids, labels=ids).loss
    loss.backward()
    found = [loss.item(), model.lm_head.weight.grad.norm().item()]
    model.zero_grad()
    (loss := model(input_ids=ids, labels=ids).loss).backward()
    graph_probe.report([found, [loss.item(), model.lm_head.weight.grad.norm().item()]])
"""


GENERATE = """
    import torch, graph_probe
    from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

    graph_probe.count_inductor(), graph_probe.count_dynamo()
    __import__("kernelcache").enable()  # after all that the imports have registered
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=2)
    model, options = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1)), CompileConfig()
    options._compile_all_devices = True
    more = dict(max_new_tokens=3, cache_implementation="static", compile_config=options)
    graph_probe.report(model.eval().generate(torch.randint(64, (1, 4)), **more))
"""


def on_a_new_host(project, name, *args, **env):
    (home := project.base / name).mkdir()
    folders = {"HOME": home, "TMPDIR": home, "TORCHINDUCTOR_CACHE_DIR": None}
    run = project.run_cached("main.py", *args, env=folders | {"TRITON_CACHE_DIR": None} | env)
    assert run.warnings == []
    return run.result


def with_a_bundle(project):
    project.cli("bundle", "all.kcb")
    return {
        "KERNELCACHE_DIR": project.base / "empty",
        "KERNELCACHE_READ_ONLY": project.root / "all.kcb",
    }


@pytest.mark.slow
@needs("transformers")
def test_a_llama_trains_on_a_new_host_with_no_compile_and_follows_an_edit(project):
    def step(host, **env):
        (found, eager), work = on_a_new_host(project, host, CUDA_VISIBLE_DEVICES="", **env)
        assert found == pytest.approx(eager, rel=1e-5)
        return found, work

    project.write("main.py", LLAMA)
    first, work = step("cold")
    assert work["graphs"] == 2 and work["c++"] > 2
    assert step("warm", **with_a_bundle(project), KERNELCACHE_ON_COMPILE="error") == (first, {})
    project.edit("main.py", "silu", "relu")
    edited, again = step("edited")
    assert edited != first and again["graphs"] == 2 and again["c++"] < work["c++"]


@pytest.mark.slow
@needs("transformers")
def test_generate_starts_on_a_new_host_with_no_compile_though_turned_on_late(project):
    def generate(host, **env):
        (home := project.base / host).mkdir()
        folders = {"HOME": home, "TMPDIR": home, "TORCHINDUCTOR_CACHE_DIR": None}
        run = project.run(env=folders | {"CUDA_VISIBLE_DEVICES": ""} | env)
        assert run.warnings == []
        return run.result

    project.write("main.py", GENERATE)
    tokens, work = generate("cold")
    assert work["graphs"] == 1
    assert generate("warm", **with_a_bundle(project)) == [tokens, {}]


@pytest.mark.slow
@needs("triton")
@pytest.mark.parametrize(("how", "fastest"), [("choice", 256), ("descent", 64)])
def test_a_kernel_is_benchmarked_on_one_host_only(project, how, fastest):
    def tune(host, **env):
        return on_a_new_host(project, host, how, WITH_TORCH=1, CUDA_VISIBLE_DEVICES="", **env)

    project.write("main.py", (TESTS / "programs/inductor_kernel.py").read_text())
    winner, work = tune("first", FASTEST=fastest)
    assert winner == [fastest] * 2 and work["benchmarks"] > 1
    # What torch's folder holds is stored too.
    folder = {"TORCHINDUCTOR_CACHE_DIR": next(project.base.glob("first/torchinductor*"))}
    other = {"KERNELCACHE_DIR": project.base / "other", "FASTEST": 0}
    assert tune("restart", **folder, **other)[0] == winner
    written = {path: path.stat().st_mtime_ns for path in project.base.glob("first/**/*_config")}
    assert tune("second", FASTEST=0, KERNELCACHE_ON_COMPILE="error") == [winner, {}]
    assert tune("third", **other) == [winner, {}]
    assert written and written == {path: path.stat().st_mtime_ns for path in written}


ON_GPU = """
    import os, torch, triton, graph_probe
    import triton.language as tl

    @triton.jit
    def scale(x, out, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at) * 2)

    def model(x, w):
        out = torch.empty_like(x)
        scale[(x.numel() // 256,)](x, out, 256)
        return (out * w).softmax(0).square().sum(), out[0, 0]

    graph_probe.count_inductor()
    x, w = torch.ones(4096, 512, device="cuda"), torch.ones(512, device="cuda", requires_grad=True)
    loss, first = torch.compile(model, options={"coordinate_descent_tuning": True})(x, w)
    loss.backward()
    graph_probe.report(first.item())
"""


@pytest.mark.gpu
def test_a_new_gpu_host_compiles_and_benchmarks_nothing(project):
    project.write("main.py", ON_GPU)
    found, work = on_a_new_host(project, "cold")
    assert found == 2 and work["graphs"] == 2 and work["benchmarks"] > 0
    forbid = {"KERNELCACHE_ON_COMPILE": "error"}
    assert on_a_new_host(project, "warm", **with_a_bundle(project), **forbid) == [2, {}]


@pytest.mark.gpu
@pytest.mark.slow
def test_an_edited_triton_kernel_of_the_users(project):
    project.write("main.py", ON_GPU.replace("True})", "False})"))
    assert on_a_new_host(project, "cold")[0] == 2
    project.edit("main.py", "* 2)", "* 3)")
    assert on_a_new_host(project, "edited")[0] == 3


TRAINS_WITH_CUDA_GRAPHS = """
import probe, torch

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True).cuda()
x, compiled = torch.randn(2, 8, 64).cuda(), torch.compile(layer, mode="reduce-overhead")
for _ in range(3):
    layer.zero_grad()
    (loss := compiled(x).square().sum()).backward()
    found = loss.item()
probe.report(abs(found - layer(x).square().sum().item()) < 0.1)
"""


@pytest.mark.gpu
def test_training_with_cuda_graphs_survives_the_tuning_of_its_kernels(project):
    project.write("main.py", TRAINS_WITH_CUDA_GRAPHS)
    for host in ("cold", "warm"):
        assert project.run_cached(env={"TORCHINDUCTOR_CACHE_DIR": project.base / host}).result
