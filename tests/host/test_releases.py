"""An adapter runs on the releases that it was tested on, and steps aside on others."""

import runpy
import textwrap

import pytest
from harness import TESTS, needs

from kernelcache._host import adapters, releases


@pytest.mark.parametrize(
    ("listed", "covered", "others"),
    [
        ("2.10", "2.10.0 2.10.7 2.10.0+cu130 2.10.0a0+b558c98.nv25.11", "2.1.0 2.100.0 2.11.0a0 x"),
        ("0.6.5", "0.6.5 0.6.5.post1 0.6.10", "0.6.4 0.7.0 0.6"),
        ("==0.1.12", "0.1.12 0.1.12.post2 0.1.12+cuda.git1a2b", "0.1.13 0.1.1 0.1.120"),
        ("4.0.0b43", "4.0.0b43 4.0.0b100 4.0.0rc1 4.0.0 4.0.1", "4.0.0b9 4.0.0a50 4.1.0"),
    ],
)
def test_which_versions_a_release_stands_for(listed, covered, others):
    assert {releases.release_of(version, [listed]) for version in covered.split()} == {listed}
    assert {releases.release_of(version, [listed]) for version in [*others.split(), ""]} == {None}


def test_the_table_names_every_adapter_and_the_manual_follows_it():
    hooking = {name for name, adapter in adapters.table().items() if adapter.after}
    assert releases.TESTED.keys() == hooking | {"scan", "bytecode"}
    page = (TESTS.parent / "docs/support.md").read_text()
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| `")]
    assert {(name.strip(" `"), words.strip()) for name, words in rows} == {
        (releases.PROJECTS.get(package, package), releases.in_words(listed))
        for packages in releases.TESTED.values()
        for package, listed in packages.items()
    }


def test_each_listed_release_has_a_row_and_its_signatures():
    rows = runpy.run_path(str(TESTS / "versions"))["ROWS"]
    for packages in releases.TESTED.values():
        package, listed = next(iter(packages.items()))
        for release in listed:
            assert f"{package}-{release.removeprefix('==')}" in rows


LIBRARY = """
    __version__ = {version!r}
    def build(source):
        import probe
        probe.compiled()
        return source.upper()
"""
ADAPTER = """
    from kernelcache import adapter

    ADAPTER = adapter.Adapter("shout", __name__, after="shout", tested={"shout": ["1.2", "1.3"]})

    class Build(adapter.Compile):
        op = dsl = "shout"
        def __init__(self, original, source):
            self.original, self.source = original, source
        def key(self, inputs):
            inputs.argument("source", self.source)
        def build(self, out, inputs):
            out.add("text", (text := self.original(self.source)).encode())
            return text
        def load(self, artifact):
            return artifact["text"].decode()

    def install(shout):
        adapter.wrap(shout, "build", lambda *given: adapter.cached(Build(*given)))
"""


@pytest.fixture
def shout(project):
    """Runs a program on some version of a library whose adapter is another package's."""
    project.write("shout_adapter.py", ADAPTER)
    project.write("shout_adapter-1.dist-info/METADATA", "Name: shout-adapter\nVersion: 1\n")
    points = "[kernelcache.adapters]\nshout = shout_adapter:ADAPTER\n"
    project.write("shout_adapter-1.dist-info/entry_points.txt", points)
    project.write("main.py", "import shout\nassert shout.build('a') == shout.build('a') == 'A'")
    project.env["PYTHONPATH"] += f":{project.root}"

    def run(version, **env):
        project.write("shout.py", textwrap.dedent(LIBRARY).format(version=version))
        return project.run_cached(env=env)

    return run


def test_an_outside_adapter_names_its_releases(shout, project):
    tested = shout("1.3.9")
    assert (tested.compiles, tested.warnings) == (1, [])
    newer = shout("1.4.0")
    (warning,) = newer.warnings
    assert newer.compiles == 2
    assert all(words in warning for words in ("shout 1.4.0", "1.2, 1.3", "KERNELCACHE_UNTESTED=1"))
    tried = shout("1.4.0", KERNELCACHE_UNTESTED="1")
    assert (tried.compiles, tried.warnings) == (0, [])

    def doctor(**env):
        run = project.cli(
            "doctor", "--json", env={"KERNELCACHE_ADAPTERS": "shout"} | env, check=False
        )
        return next(check for check in run.json()["checks"] if check["name"] == "shout")

    assert (found := doctor())["status"] == "fault" and "shout 1.4.0" in found["detail"]
    assert "KERNELCACHE_UNTESTED=1" in found["remedy"]
    assert doctor(KERNELCACHE_UNTESTED="1")["status"] == "warning"


def test_a_package_that_names_no_version_counts_by_its_installed_one(shout, project):
    assert "unknown version" in shout(None).warnings[0]
    project.write("shout-1.2.4.dist-info/METADATA", "Name: shout\nVersion: 1.2.4\n")
    assert (shout(None).compiles, shout(None).compiles) == (1, 0)


def test_checking_a_version_imports_no_metadata(shout, project):
    project.write("main.py", "import shout, sys\nassert 'importlib.metadata' not in sys.modules")
    assert shout("1.2.0").warnings == []


AS_VENDORS = """
    import sys, triton, kernelcache.adapter
    triton.__version__ = sys.argv[1].replace("X", ".".join(triton.__version__.split(".")[:2]))
    if sys.argv[2:]:
        from triton.runtime import build
        old = build._build
        build._build = lambda *given, vendors_flag=None: old(*given)
    kernelcache.enable()
    triton.KernelInterface()[1]  # its first use
    print(kernelcache.adapter.is_on("triton"))
"""


@needs("triton")
@pytest.mark.dsl
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["X.0+git8d5a3a2.nv26.1"], ""),
        (["X.0+git8d5a3a2.nv26.1", "changed"], "parameters of triton.runtime.build._build"),
        (["3.99.0"], "triton 3.99.0 is not among the tested releases (3.5 to"),
    ],
)
def test_a_vendors_build_counts_if_what_we_hook_has_the_tested_parameters(project, arguments, said):
    project.write("main.py", AS_VENDORS)
    run = project.run("main.py", *arguments)
    assert run.stdout.split() == [str(not said)]
    assert [said in warning for warning in run.warnings] == [True] * bool(said)


def test_a_difference_in_a_module_that_is_imported_later_turns_the_adapter_off(project):
    project.write("jax/__init__.py", "__version__ = '0.10.0.dev20260101+abc'")
    module, name = "jax._src.compilation_cache", "get_cache_key"
    project.write(f"{module.replace('.', '/')}.py", f"def {name}(changed): pass")
    project.write(
        "main.py",
        f"""
        import jax, kernelcache
        from kernelcache._host import releases
        from kernelcache.adapter import is_on
        kernelcache.enable()
        assert releases.may_run("xla") and is_on("xla")
        import {module}
        assert not is_on("xla")
        """,
    )
    (warning,) = project.run().warnings
    assert name in warning and "0.10.0.dev20260101+abc" in warning


def test_on_another_python_nothing_is_trusted_to_the_scan(project):
    project.write(
        "main.py",
        """
        import sys
        sys.version = "3.99.0 (main)"
        import kernelcache, probe

        @kernelcache.jit_cache
        def build(n):
            probe.compiled()
            return b"x" * n

        assert build(2) == b"xx"
        """,
    )
    for run in (project.run(), project.run()):
        (warning,) = run.warnings
        assert run.compiles == 1 and "python 3.99.0" in warning
    tried = [project.run(env={"KERNELCACHE_UNTESTED": "1"}) for _ in range(2)]
    assert [(run.compiles, run.warnings) for run in tried] == [(1, []), (0, [])]
