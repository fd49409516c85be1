"""XLA's tuning results. tests/field has the rest."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import needs

from kernelcache._adapters.xla.fusions import Fusions

pytestmark = needs("jax")

MAIN = """
    import glob, os, sys, jax, numpy, graph_probe, probe
    from jax._src import compiler

    graph_probe.count_xla()
    original, found = compiler.backend_compile_and_load, []

    def compile(backend, module, devices, options, callbacks):
        folder = options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir
        found.append(len(glob.glob(f"{folder}/**/*.*", recursive=True)) if folder else None)
        return original(backend, module, devices, options, callbacks)

    def step(x):
        return (x @ x).astype("float32"), x[0, 0] * int(sys.argv[1])

    compile._kernelcache_hook = compile.__wrapped__ = original  # so that it is no input
    compiler.backend_compile_and_load = compile
    product, number = jax.jit(step)(numpy.ones((256, 256), "float16"))
    probe.report([numpy.asarray(product)[0, 0].item(), numpy.asarray(number).item(), found])
"""  # noqa: E501


@pytest.mark.gpu
def test_on_a_gpu_an_executable_hits_and_an_edited_one_finds_the_tunings(project):
    project.write("main.py", MAIN)
    project.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    cold, warm, edited = (project.run_cached("main.py", n) for n in (2, 2, 3))
    assert (cold.result, warm.result) == ([256, 2, [0]], [256, 2, []])
    assert edited.result[:2] == [256, 3] and edited.result[2][0] > 0
    assert cold.warnings + warm.warnings + edited.warnings == []


def test_tuning_results_pile_up_for_a_function_and_a_gpu_model():
    """The files stand in for those that XLA writes on a GPU."""
    backend = SimpleNamespace(platform="gpu", platform_version="cuda 13")
    debug = SimpleNamespace(xla_gpu_cuda_data_dir="")
    build = SimpleNamespace(debug_options=debug)
    options = SimpleNamespace(executable_build_options=build, env_option_overrides=[])

    def compile(fusion, model="H100"):
        fusions = Fusions("jit_step", backend, SimpleNamespace(device_kind=model), options)
        with fusions.in_folder(debug):
            folder = Path(debug.xla_gpu_per_fusion_autotune_cache_dir)
            found = {path.read_text() for path in folder.iterdir()}
            (folder / f"{fusion}.textproto").write_text(fusion)
        assert not folder.exists()
        return found

    assert [compile(name) for name in "abb"] == [set(), {"a"}, {"a", "b"}]
    assert compile("a", "B200") == set()
