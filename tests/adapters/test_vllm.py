"""vLLM's compiled models hit on a new host, and follow what its own key misses.

These need the Python of an environment with vLLM in VLLM_PYTHON: see `tests/versions vllm`.
"""

import pytest
from harness import VLLM_PYTHON, VLLM_VARIABLES, needs

pytestmark = [pytest.mark.slow, needs("vllm")]

TOY = """
import torch
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.layernorm import RMSNorm

SHIFT = 1.0

@torch.library.custom_op("toy::attention", mutates_args=["out"])
def attention(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.flip(1))

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scale = RMSNorm(16), 2.0

    def scaled(self, x):
        return x * self.scale + SHIFT

    def forward(self, x):
        x = self.scaled(self.norm(x))
        attention(x, out := torch.empty_like(x))
        return out

@support_torch_compile
class Toy(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x: torch.Tensor):
        for layer in self.layers:
            x = layer(x)
        return x
"""
MAIN = """
import os, sys, kernelcache, graph_probe, probe, torch
from unittest import mock
import vllm_probe, toy

graph_probe.count_inductor(), graph_probe.count_dynamo()

def attempt(change=lambda model: None, rank=0):
    "Reports whether it agrees with eager mode and the work done, or why it would compile."
    with vllm_probe.serving(piecewise=os.environ["PIECEWISE"], rank=rank) as config:
        change(model := toy.Toy(vllm_config=config))
        try:
            model(torch.ones(8, 16))
        except kernelcache.CompileForbidden as error:
            return probe.report(error.reason)
        x = torch.randn(5, 16)
        graph_probe.report(torch.allclose(model(x), model.forward(x), atol=1e-4))

exec(sys.argv[1])
"""
EDITS = """
attempt()
with kernelcache.no_compile():
    attempt(lambda model: setattr(model.layers[1], "scale", 3.0))
    attempt(lambda model: model.layers[2].register_forward_hook(lambda *_: None))
    attempt(rank=1)
    with mock.patch.object(toy, "SHIFT", 5.0):
        attempt()
    with mock.patch.object(toy.Layer, "scaled", lambda self, x: x):  # as a plugin would
        attempt()
    with mock.patch.dict(os.environ, VLLM_PP_LAYER_PARTITION="3"):
        attempt()
    attempt(lambda model: model.compilation_config.inductor_compile_config.update(dce=False))
    with open("toy.py", "a") as file:
        file.write("Layer.forward.edited = True")
    attempt()
    import plugin
    attempt()
"""


def job(project, host, code, *flags, **env):
    (home := project.base / host).mkdir(exist_ok=True)
    places = {"HOME": home, "TMPDIR": home, "TORCHINDUCTOR_CACHE_DIR": None, "XDG_CACHE_HOME": None}
    env = VLLM_VARIABLES | places | {"KERNELCACHE_ADAPTERS": "all,dynamo"} | env
    run = project.cli("run", *flags, "--", VLLM_PYTHON, "main.py", code, env=env)
    assert not [line for line in run.warnings if "wrote" not in line], run.stderr
    return run.results


@pytest.mark.parametrize("piecewise", ["", "1"], ids=["whole", "piecewise"])
def test_a_new_host_neither_traces_nor_compiles_and_each_edit_is_named(project, piecewise):
    project.write("toy.py", TOY)
    project.write("main.py", MAIN)
    project.env["PIECEWISE"] = piecewise
    bundle = project.base / "job.bundle"
    ((agrees, work),) = job(project, "first", "attempt()", "--bundle", bundle)
    assert agrees and work["frames"] == 1 and work["graphs"] and work["c++"]
    assert {event["outcome"] for event in project.events()} <= {"compiled", "disk_hit"}
    project.write("plugin/__init__.py", "def register(): pass")
    project.write("plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    project.write(
        "plugin-1.dist-info/entry_points.txt", "[vllm.general_plugins]\np=plugin:register"
    )
    new_host = {"KERNELCACHE_DIR": project.base / "empty", "KERNELCACHE_READ_ONLY": bundle}
    hit, *reasons = job(project, "second", EDITS, **new_host)
    assert hit == [True, {}]
    expected = [
        "model.layers.1.scale was 2.0, now 3.0",
        "model.layers.2._forward_hooks",
        "argument rank was 0_0, now 1_0",
        "SHIFT was 1.0, now 5.0",
        "toy.Layer.scaled changed",
        "variable VLLM_PP_LAYER_PARTITION was None, now 3",
        "vLLM's compilation_config changed",
        "toy.py changed",
        "plugin plugin was absent",
    ]
    assert [
        (want, said) for want, said in zip(expected, reasons, strict=True) if want not in said
    ] == []


SKIPPED = """
from vllm.compilation.counter import compilation_counter as counter
attempt()
probe.report([counter.num_backend_compilations, counter.num_compiled_artifacts_saved])
"""


def test_a_repeated_layer_is_no_error_where_each_graph_is_cached_by_itself(project):
    """vLLM ends the compile of a graph that it already has by raising StopCompiling."""
    project.write("toy.py", TOY)
    project.write("main.py", MAIN)
    project.env |= {"PIECEWISE": "1", "VLLM_USE_AOT_COMPILE": "0"}
    (agrees, work), (begun, finished) = job(project, "first", SKIPPED)
    assert agrees and begun > finished >= work["graphs"] > 0
    (agrees, work), _ = job(project, "second", SKIPPED, KERNELCACHE_ON_COMPILE="error")
    assert (agrees, work) == (True, {"frames": 1})
    assert {event["outcome"] for event in project.events()} == {"traced", "compiled", "disk_hit"}
    assert project.failures() == []
