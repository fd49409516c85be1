"""Skipping Dynamo's trace. The programs, in tests/stale/dynamo, share one import of torch."""

import json

import pytest
from harness import TESTS, needs

pytestmark = needs("torch")
SEARCH = TESTS / "stale" / "dynamo"


def search(project, *arguments):
    return json.loads(project.run(SEARCH, *arguments).stdout.splitlines()[-1])


@pytest.mark.slow
def test_what_users_do_with_a_stored_trace(project):
    project.run(SEARCH / "stories.py")


@pytest.mark.slow
def test_flex_attention_skips_its_trace_until_its_functions_change(project):
    project.run(SEARCH / "stories.py", "flex_attention_follows_its_functions")


@pytest.mark.slow
def test_sdpa_kernel_and_retain_graph_work_after_a_hit(project):
    stories = "sdpa_kernel_still_chooses_the_kernel", "a_stored_backward_pass_can_run_twice"
    project.run(SEARCH / "stories.py", *stories)


@pytest.mark.slow
def test_ddp_with_several_buckets_skips_its_trace_on_a_new_host(project):
    project.run(SEARCH / "ranks.py")


@pytest.mark.slow
def test_no_generated_edit_gives_a_wrong_result(project):
    counts = search(project, "--edits", 200, "--seed", 1)
    assert counts["edits that changed the result"] > 150


@pytest.mark.slow
@needs("transformers")
def test_models_of_transformers_skip_their_trace_on_a_new_host(project):
    counts = search(project, "--models", "llama", "bert")
    assert counts["architectures that skip every trace"] == 2


@pytest.mark.slow
@needs("timm", "diffusers")
def test_models_of_timm_and_diffusers_skip_their_trace_on_a_new_host(project):
    counts = search(project, "--models", "timm", "diffusers")
    assert counts["architectures that skip every trace"] == 2


@pytest.mark.slow
def test_another_release_of_torch_traces_with_no_warning(project):
    program = """
        import torch, probe
        from kernelcache._host import releases

        releases.TESTED["dynamo"] = {"torch": ["1.0"]}
        probe.report(torch.compile(lambda x: x @ x)(torch.ones(2, 2)))
    """
    project.write("main.py", program)
    for _ in range(2):
        assert project.run_cached().warnings == []
    outcomes = {event["dsl"]: event["outcome"] for event in project.events()}
    assert (outcomes["dynamo"], outcomes["aot_autograd"]) == ("traced", "disk_hit")


CUDA_GRAPHS = """
    import torch, graph_probe
    from torch._inductor import cudagraph_trees

    graph_probe.count_dynamo()
    torch.manual_seed(0)
    layer, found = torch.nn.Linear(8, 8).cuda(), []
    step = torch.compile(layer, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, the recording, and replays
        x, gradients = torch.randn(4, 8).cuda(), []
        for function in (step, layer):
            layer.zero_grad()
            function(x).square().sum().backward()
            gradients.append(layer.weight.grad.clone())
        found.append(torch.allclose(*gradients, atol=1e-4))
    manager = cudagraph_trees.get_manager(0, create_if_none_exists=False)
    graph_probe.report([all(found), bool(manager and any(manager.roots.values()))])
"""
DDP = CUDA_GRAPHS.replace(
    """    step = torch.compile(layer, mode="reduce-overhead")
""",
    """    graph_probe.count_inductor()
    dist, nn = torch.distributed, torch.nn
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(layer, nn.Linear(8, 600), nn.ReLU(), nn.Linear(600, 600)).cuda()

    class Whole(nn.Sequential):  # Dynamo does not trace torch's own `forward` under DDP
        def forward(self, x):
            return self[0](x)

    step = torch.compile(nn.parallel.DistributedDataParallel(Whole(model)), mode="reduce-overhead")
""",
).replace("(step, layer)", "(step, model)")
DDP = DDP.replace("layer.zero_grad", "model.zero_grad").replace("1e-4", "1e-3")


@pytest.mark.gpu
def test_training_still_replays_cuda_graphs_with_no_trace(project):
    project.write("main.py", CUDA_GRAPHS)
    env = {"TORCHINDUCTOR_COMPILE_THREADS": 1}
    cold, warm = (project.run_cached(env=env) for _ in range(2))
    assert cold.result[0] == [True, True] and cold.result[1]["frames"]
    assert (warm.result, warm.warnings) == ([[True, True], {}], [])


@pytest.mark.gpu
def test_ddp_buckets_replay_cuda_graphs_with_no_trace(project):
    project.write("main.py", DDP)
    env = {"TORCHINDUCTOR_COMPILE_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    cold, warm = (project.run_cached(env=env) for _ in range(2))
    assert cold.result[0] == warm.result[0] == [True, True] and cold.result[1]["traces"] > 1
    assert ("traces" not in warm.result[1], warm.warnings) == (True, [])


@pytest.mark.gpu
@needs("transformers")
def test_generate_with_cuda_graphs_skips_its_trace(project):
    program = TESTS.parent / "benchmarks" / "programs" / "generate.py"
    cold, warm = (project.run_cached(program, env={"LAYERS": 2}) for _ in range(2))
    assert warm.stdout.split()[-1] == cold.stdout.split()[-1] and warm.warnings == []
    events = [event for event in project.events() if event["dsl"] == "dynamo"]
    assert [event["outcome"] for event in events] == ["traced", "disk_hit"], events


@pytest.mark.gpu
@pytest.mark.slow
@needs("transformers")
def test_models_on_a_gpu_skip_their_trace_on_a_new_host(project):
    said = project.run(SEARCH, "--cuda", "--models", "llama", "bert").stdout
    assert json.loads(said.splitlines()[-1])["architectures that skip every trace"] == 2, said
