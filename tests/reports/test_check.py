"""`kernelcache check` foretells what a job then finds. tests/field runs it on real compilers."""

import platform
import shutil

import pytest
from command_line import cli
from harness import TESTS, Project, needs

from kernelcache._model.entry import Header, pack
from kernelcache._model.key import RULES, Key
from kernelcache._store.local.directory import Directory

# A compiler that is a package, of which only some files count, and that starts a program.
COMPILER = """
    import os, probe
    from kernelcache import adapter

    assert "IS_THE_JOB" in os.environ, "the compiler was imported"

    class Compile(adapter.Compile):
        op, dsl = "gemm", "tinycc"

        def __init__(self, n):
            self.n = n

        def key(self, inputs):
            inputs.argument("n", self.n)
            inputs.value("target", adapter.settings().target)
            inputs.package("tinycc", skip=lambda name: name == "notes.txt")
            inputs.program("tinyas")
            inputs.cpu()

        def build(self, out, inputs):
            probe.compiled()
            inputs.file(os.path.dirname(__file__) + "/../tinylib/tiny.h")
            inputs.file("project.h")
            out.add("code", b"code %d" % self.n)

        def load(self, artifact):
            pass
"""
PROGRAM = """
    import kernelcache, probe, tinycc
    from kernelcache import adapter

    for n in range(3):
        adapter.cached(tinycc.Compile(n))
"""


def image(base):
    project = Project(base)
    project.write("main.py", PROGRAM)
    project.write("project.h", "")
    project.write("site-packages/tinycc/__init__.py", COMPILER)
    for name in (
        "tinycc/passes.py",
        "tinycc/notes.txt",
        "tinylib/tiny.h",
        "tinycc-1.2.dist-info/M",
    ):
        project.write(f"site-packages/{name}", "old")
    project.write("bin/tinyas", "#!/bin/sh\n").chmod(0o755)
    project.env["PYTHONPATH"] += f":{project.root}/site-packages"
    project.env["PATH"] += f":{project.root}/bin"
    project.env |= {"KERNELCACHE_TARGET": "sm_90a", "CUDA_VISIBLE_DEVICES": ""}
    return project


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    builder = image(tmp_path_factory.mktemp("builder"))
    builder.run(env={"IS_THE_JOB": 1})
    builder.cli("bundle", builder.base / "kernels.bundle")
    shutil.rmtree(builder.root)
    return builder.base / "kernels.bundle"


def upgrade(project):
    site = project.root / "site-packages"
    (site / "tinycc-1.2.dist-info").rename(site / "tinycc-1.3.dist-info")


def without_toolchain(project, trusted):
    (project.root / "bin/tinyas").unlink()
    project.env["KERNELCACHE_TRUST_TOOLCHAIN"] = trusted
    project.edit("site-packages/tinycc/notes.txt", "old", "new")


def with_keys(project):
    project.env["KERNELCACHE_TRUSTED_KEYS"] = project.cli("keygen", "--json").json()["public_key"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: without_toolchain(p, "1"), None),
        (lambda p: without_toolchain(p, "0"), "compiler tinyas is absent"),
        (upgrade, "tinycc was 1.2, now 1.3"),
        (
            lambda p: p.edit("site-packages/tinycc/passes.py", "old", "new"),
            "tinycc differ",
        ),
        (lambda p: p.edit("site-packages/tinylib/tiny.h", "old", "new"), "tiny.h changed"),
        (lambda p: p.edit("bin/tinyas", "\n", "\ntrue\n"), "compiler tinyas changed"),
        (lambda p: p.env.update(KERNELCACHE_TARGET="10.0a"), "target was sm_90a, now sm_100a"),
        pytest.param(with_keys, "it is not signed", marks=needs("cryptography")),
    ],
)
def test_it_agrees_with_the_job_on_another_image(bundle, tmp_path, change, cause):
    project = image(tmp_path)
    change(project)
    run = project.cli("check", bundle, "--json", check=False)
    job = project.run(env={"IS_THE_JOB": 1, "KERNELCACHE_READ_ONLY": bundle})
    found = run.json()
    assert (run.status, found["fitting"], job.compiles) == ((1, 0, 3) if cause else (0, 3, 0))
    for group in found["misses"]:
        assert cause in group["cause"] and (group["entries"], group["functions"]) == (3, ["gemm"])
    assert "the job's own code" in found["unchecked"][-1]


def test_a_build_host_names_the_gpu_and_doctor_checks_each_layer(bundle, tmp_path):
    project = image(tmp_path)
    del project.env["KERNELCACHE_TARGET"]
    project.env.pop("CUTE_DSL_ARCH", None)
    assert "Not checked: the target" in project.cli("check", bundle).stdout
    assert "the target" not in project.cli("check", bundle, "--device", "H100").stdout
    run = project.cli("check", bundle, "--target", "sm_80", check=False)
    assert run.status == 1 and "3 entries (" in run.stdout and "now sm_80" in run.stdout

    def doctor():
        env = {"KERNELCACHE_READ_ONLY": bundle, "KERNELCACHE_ADAPTERS": "none"}
        checks = project.cli("doctor", "--json", env=env, check=False).json()["checks"]
        return next((c["status"], c["detail"]) for c in checks if c["name"] == "read-only")

    assert doctor() == ("ok", f"{bundle}: 3 of 3 entries can be used here")
    upgrade(project)
    status, detail = doctor()
    assert status == "fault" and detail.endswith("tinycc was 1.2, now 1.3")


def test_damage_an_earlier_release_and_an_empty_bundle_do_not_fit(bundle, tmp_path):
    project = image(tmp_path)
    (project.root / "damaged").write_bytes(bundle.read_bytes().replace(b"code 1", b"code 7"))
    project.cli("bundle", "empty")
    for name, said in (
        ("damaged", "2 of 3 entries can be used here.\n  1 entry (0 ms): it is damaged"),
        (TESTS / "fixtures/bundle-v1", "another release of kernelcache"),
        ("empty", "holds no entries"),
    ):
        run = project.cli("check", name, check=False)
        assert run.status == 1 and said in run.stdout


def test_on_another_python_a_kernel_misses_or_is_traced_again(own_cache):
    """The entries are as CuTe DSL and a function that returns bytes leave them."""
    folder, old = Directory(str(own_cache)), {"python": "3.9.1", "rules": RULES}
    kernel, shortcut, other = (Key(name, {}).address for name in "abc")
    for header in (
        Header(kernel, cost_ms=2000, parts={"rules": RULES}, notes={"sources": "", **old}),
        Header(shortcut, "shortcut", cost_ms=2500, parts=old, meta={"entry": kernel.name}),
        Header(other, cost_ms=49_000, parts=old),
    ):
        folder.put(header.address, pack(header, {}))
    cause = f"Python was 3.9.1, now {platform.python_version()}"
    assert cli("check", own_cache, status=1).splitlines()[1:3] == [
        f"  1 entry (49.0 s): {cause}",
        f"  1 entry (500 ms to trace again): {cause}",
    ]


def test_a_wheel_that_a_key_names_by_version_alone_fits(own_cache):
    """As XLA's keys name JAX's CUDA plugin, which is a package too."""
    key = Key("kernel", {"compiler pytest": pytest.__version__})
    header = Header(key.address, op="kernel", dsl="xla", parts=key.readable())
    Directory(str(own_cache)).put(key.address, pack(header, {"code": b"code"}))
    assert "1 of 1" in cli("check", own_cache)
