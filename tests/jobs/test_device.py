"""Compiling with no GPU, for code that asks about one."""

import json
import sys

import pytest
from harness import HAS_GPU, TESTS, needs

from kernelcache._host import device, profiles, recording

ANSWERS = TESTS / "programs/device_answers.py"
H100 = "NVIDIA H100 80GB HBM3"
HIDDEN = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": None, "QUACK_ARCH": None}
# Makes kernelcache see an H100. The libraries still have none to ask, so only a hit can succeed.
ON_AN_H100 = f"""
from kernelcache._host import device
device.visible_gpus = lambda visible: (device.Gpu({H100!r}, 9, 0),)
"""
ASKING = """
    import functools, kernelcache, probe
    from cuda.bindings import driver

    def ask(name):
        attribute = getattr(driver.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name)
        return driver.cuDeviceGetAttribute(attribute, 0)[1]

    @kernelcache.jit_cache
    def kernel(name):
        probe.compiled()
        return str(ask(name)).encode()

    remembered = functools.cache(ask)

    @kernelcache.jit_cache
    def later():
        probe.compiled()
        return str(remembered("L2_CACHE_SIZE")).encode()
"""


def run(project, *flags, code, **options):
    return project.cli("run", *flags, "--", sys.executable, "-c", code, env=HIDDEN, **options)


def on_an_h100(project, code, **env):
    env |= {"KERNELCACHE_ON_COMPILE": "error"}
    return project.run_cached("-c", ON_AN_H100 + code, env=HIDDEN | env, check=False)


@needs("cuda")
def test_attributes_have_the_drivers_numbers():
    from cuda.bindings.driver import CUdevice_attribute

    for name, number in device.ATTRIBUTES.items():
        assert getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name.upper()}") == number
    assert profiles.named("h100").values.keys() == {*device.ATTRIBUTES, "total_memory"}


def test_profiles_go_by_the_names_that_people_type(project):
    assert {profiles.named(w).name for w in ("H100", " h100-sxm5", "h100_80GB", H100)} == {H100}
    assert profiles.named("RTX 4090").arch == "sm_89"
    for flags, said in ((["h1000"], "h100-pcie"), (["h100", "--target", "sm_80"], "is sm_90a")):
        refused = run(project, "--device", *flags, code="", check=False)
        assert refused.status == 2 and said in refused.stderr


@needs("cuda")
def test_an_exact_answer_serves_the_gpus_host_and_a_guess_never_does(project):
    project.write("kernels.py", ASKING)
    exact, guess = "kernels.kernel('MULTIPROCESSOR_COUNT')", "kernels.kernel('L2_CACHE_SIZE')"
    start = "import kernels, probe\n"
    built = run(project, "--device", "h100", code=f"{start}{exact}; {guess}; kernels.later()")
    assert built.compiles == 3
    run(
        project,
        "--device",
        "h100",
        code=f"{start}kernels.remembered('L2_CACHE_SIZE'); kernels.later()",
    )
    assert on_an_h100(project, f"{start}probe.report({exact})").result == "132"
    for call in (guess, "kernels.later()"):
        assert "CompileForbidden" in on_an_h100(project, start + call).stderr


@needs("cuda")
def test_replay_answers_from_the_recording(project):
    project.write("kernels.py", ASKING)
    call = "import kernels, probe; probe.report(kernels.kernel('MULTIPROCESSOR_COUNT'))"
    run(project, "--device", "h100", "--record", "job.jsonl", code=call)
    project.edit("job.jsonl", '"multiprocessor_count":132', '"multiprocessor_count":120')
    project.cli("clear")
    project.cli("precompile", "job.jsonl", "--bundle", "job.bundle")
    project.cli("clear")
    assert on_an_h100(project, call, KERNELCACHE_READ_ONLY="job.bundle").result == "120"


def test_a_recorded_device_is_read_and_a_bad_one_is_named():
    (line,) = (TESTS / "fixtures/recording-device-v1.jsonl").read_bytes().splitlines()
    assert recording.parse_line(line).device.values["multiprocessor_count"] == 132
    for bad in (None, [], {"name": "x"}, json.loads(line)["device"] | {"warp_size": "32"}):
        with pytest.raises(ValueError, match="device"):
            recording.parse_line(json.dumps(json.loads(line) | {"device": bad}).encode())


@needs("torch")
@pytest.mark.slow
def test_a_module_that_uses_any_gpu_it_hears_of_is_still_replayed(project):
    project.write(
        "kernels.py",
        """
        import torch, kernelcache
        SCRATCH = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")

        @kernelcache.jit_cache
        def kernel():
            return b"kernel"
        """,
    )
    run(project, "--record", "job.jsonl", code="import kernels; kernels.kernel()")
    project.cli("clear")
    assert (
        project.cli("precompile", "job.jsonl", "--device", "h100", "--json").json()["compiled"] == 1
    )


@needs("fla", "torch", "triton")
@pytest.mark.slow
def test_flash_linear_attention_is_built_with_no_gpu(project):
    run(project, "--compile-only", "--target", "sm_90a", code="import fla.ops.gla")
    job = """if True:
        import torch, probe, triton_probe, fla.utils
        from fla.ops.utils.cumsum import chunk_local_cumsum
        with torch._subclasses.FakeTensorMode():
            chunk_local_cumsum(torch.empty(2, 512, 4, device="cuda"), 64)
        probe.report([fla.utils.check_shared_mem("hopper"), fla.utils.get_multiprocessor_count()])
    """
    first = run(project, "--device", "h100", "--record", "job.jsonl", code=job)
    assert first.result == [True, 132] and first.compiles > 1
    project.cli("clear")
    replayed = project.cli("precompile", "job.jsonl", "-j1", "--json").json()
    assert replayed["compiled"] == first.compiles
    assert run(project, "--device", "h100", code=job).compiles == 0


QUACK_GEMM = """
import probe, kernelcache, torch, quack.gemm
with torch._subclasses.FakeTensorMode(), kernelcache.compile_only_mode():
    a, b, d = (torch.empty(1, 512, 512, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    quack.gemm.gemm(a, b, d, None, None, 128, 128, 2, 1)
"""


@needs("quack")
@pytest.mark.slow
def test_quacks_gemm_is_built_with_no_gpu_and_hits_with_no_trace(project):
    assert run(project, "--device", "h100", code=QUACK_GEMM).compiles == 2  # with HardwareInfo's
    before = len(project.events())
    if HAS_GPU:
        real = QUACK_GEMM.replace(
            "torch._subclasses.FakeTensorMode(), kernelcache.compile_only_mode()", "torch.no_grad()"
        )
        assert project.run_cached("-c", real).compiles == 0
    else:
        on_an_h100(project, QUACK_GEMM, KERNELCACHE_TARGET="sm_90a")
    hit = project.events()[before]
    assert (hit["op"], hit["outcome"], hit["trace_ms"]) == ("gemm._compile_gemm", "disk_hit", 0)


@needs("cutlass", "torch", "triton")
@pytest.mark.slow
def test_every_library_gets_the_profiles_answers(project):
    answers = project.cli("run", "--device", "h100", "--", sys.executable, ANSWERS).result
    assert answers["torch name"] == answers["driver name"] == H100
    assert {value for name, value in answers.items() if "multiprocessor_count" in name} == {132}
    assert (answers["triton max_shared_mem"], answers["clusters of 2"]) == (232448, 66)


@needs("cutlass", "torch", "triton")
@pytest.mark.gpu
def test_the_profile_and_the_recording_answer_as_the_card_does(project):
    """Both programs run at once, since each spends its time on imports."""
    name = device.visible_gpus(None)[0].model
    flags = (["--record", "job.jsonl"], ["--device", name])
    started = [
        project.start("-m", "kernelcache", "run", *f, "--", sys.executable, ANSWERS) for f in flags
    ]
    real, ours = (one.finish().result for one in started)
    guessed = ("total_memory", "cache_size", "clock_rate", "bus_width", "max_blocks", "of 4")
    print({name: (real[name], ours[name]) for name in real if real[name] != ours[name]})
    exact = [name for name in real if not any(word in name for word in guessed)]
    assert {name: ours[name] for name in exact} == {name: real[name] for name in exact}
    recorded = recording.parse((project.root / "job.jsonl").read_bytes())[0][-1].device
    assert (recorded.name, recorded.values["total_memory"]) == (name, real["torch total_memory"])
    for attribute in device.ATTRIBUTES:
        assert recorded.values[attribute] == real[f"driver {attribute}"]
