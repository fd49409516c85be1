"""AOTInductor's packages and libraries hit on a new host, and follow the graph and the weights."""

import pytest
from harness import needs

pytestmark = needs("torch")

# One process takes several steps, since importing Inductor costs more than a hit.
MODEL = """
import os, sys, graph_probe, probe, torch

graph_probe.count_aoti()
DEVICE = os.environ.get("DEVICE", "cpu")

class Net(torch.nn.Module):
    def __init__(self, seed=0, scale=2.0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = torch.nn.Linear(64, 4096), torch.nn.Linear(4096, 4)
        self.scale = scale

    def forward(self, x):
        return self.second(self.first(x).relu()) * self.scale

def attempt(model=None, *, largest=64, library=None, **options):
    "Whether it agrees with eager mode, and whether it was compiled. None if it was forbidden."
    model, x = (model or Net()).to(DEVICE).eval(), torch.ones(3, 64, device=DEVICE)
    sizes = ({0: torch.export.Dim("batch", max=largest)},)
    program = torch.export.export(model, (x,), dynamic_shapes=sizes)
    options = {name.replace("__", "."): value for name, value in options.items()}
    options["aot_inductor.precompile_headers"] = DEVICE != "cpu"  # which is slow for one model
    options["aot_inductor.compile_wrapper_opt_level"] = "O0"
    before = graph_probe.counts["models"]
    with torch.no_grad():
        try:
            if library:
                options["aot_inductor.output_path"] = os.path.abspath(library)
                path = torch._inductor.aot_compile(program.module(), (x,), options=options)
                compiled = torch._export.aot_load(path, DEVICE)
            else:
                path = torch._inductor.aoti_compile_and_package(program, inductor_configs=options)
                compiled = torch._inductor.aoti_load_package(path)
                if options.get("aot_inductor.package_constants_on_disk_format"):
                    load = torch.export.pt2_archive._package.load_pt2
                    compiled = load(path, load_weights_from_disk=True).aoti_runners["model"]
                elif options.get("aot_inductor.package_constants_in_so") is False:
                    names = compiled.get_constant_fqns()  # Inductor has inlined the smallest
                    weights = {name: model.get_parameter(name) for name in names}
                    compiled.load_constants(weights, check_full_update=True)
        except __import__("kernelcache").CompileForbidden as error:
            return probe.report(error.reason)
        x = torch.randn(5, 64, device=DEVICE)
        agrees = all(torch.allclose(compiled(x), model(x), atol=1e-3) for _ in range(2))
    probe.report([agrees, graph_probe.counts["models"] - before])

exec(sys.argv[1])
"""
COMPILED, HIT = [True, 1], [True, 0]


def job(project, host, code, **env):
    project.write("main.py", MODEL)
    (home := project.base / host).mkdir(exist_ok=True)
    places = {"HOME": home, "TMPDIR": home, "TORCHINDUCTOR_CACHE_DIR": None}
    places["TORCHINDUCTOR_VEC_ISA_OK"] = 1  # or torch builds six test programs
    places["KERNELCACHE_ADAPTERS"] = "all,dynamo"
    run = project.run_cached("main.py", code, env=places | env)
    assert not run.warnings, run.stderr
    return run.results


def stored_bytes(project):
    return sum(path.stat().st_size for path in project.entries("result"))


EDITS = """
attempt()
with __import__("kernelcache").no_compile():
    attempt(Net(seed=1))
    attempt(Net(scale=3.0))
    attempt(largest=32)
    attempt(epilogue_fusion=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_package_hits_on_a_new_host_and_each_edit_is_named(project, device):
    assert job(project, "first", "attempt()", DEVICE=device) == [COMPILED]
    assert [one["outcome"] for one in project.events() if one["dsl"] == "aoti"] == ["compiled"]
    assert not [one for one in project.events() if "cache is off" in one["reason"]]
    (entry,) = [path for path in project.entries("result") if b"exported Net" in path.read_bytes()]
    library = next((project.base / "first").rglob("*.wrapper.so"))
    assert entry.stat().st_size < library.stat().st_size - 64 * 4096 * 4 + 300_000
    hit, weights, scale, sizes, option = job(project, "second", EDITS, DEVICE=device)
    assert hit == HIT
    assert weights == "the weights changed"
    assert scale.startswith("traced node ") and "2.0" in scale and "3.0" in scale
    assert sizes == "dynamic sizes changed"
    assert option.startswith("config epilogue_fusion was True, now False")


@pytest.mark.slow
def test_weights_outside_the_package_are_no_inputs_and_a_library_hits_too(project):
    steps = "attempt(Net({}), aot_inductor__package_constants_in_so=False); attempt(library='{}')"
    assert job(project, "first", steps.format(0, "a/net.so")) == [COMPILED, COMPILED]
    # Only small tensors count, such as the last bias.
    other = "net = Net(); net.first.weight.data += 1; " + steps.replace("Net({})", "net")
    assert job(project, "second", other.format("b/net.so")) == [HIT, HIT]


PICKLED = """
class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", torch.zeros(16, 4))
        self.register_buffer("tens", torch.zeros(16, 4))

    def forward(self, x):
        return super().forward(x) + self.ones.add_(1)[0] - self.tens.add_(10)[1]

on_disk = {"in_so": False, "on_disk_format": "pickle_weights"}
attempt(Counting(), **{f"aot_inductor__package_constants_{n}": one for n, one in on_disk.items()})
"""


@pytest.mark.slow
def test_pickled_weights_are_not_stored_and_equal_buffers_stay_apart(project):
    assert job(project, "first", PICKLED) == [COMPILED]
    (entry,) = [one for one in project.entries("result") if b"exported Count" in one.read_bytes()]
    library = next((project.base / "first").rglob("*.wrapper.so"))
    assert entry.stat().st_size < library.stat().st_size + 300_000
    assert job(project, "second", PICKLED) == [HIT]
