"""The pytest plugin and `kernelcache.testing`."""

import shutil

import pytest

import kernelcache
from kernelcache import testing

KERNELS = """
import kernelcache

class Doubling:
    def __call__(self, x): return 2 * x
    def encode(self, result): return b""
    def decode(self, data): return Doubling()

@kernelcache.jit_cache(codec=Doubling())
def build(n):
    return Doubling()
"""
TESTS = """
import pytest
from kernels import build

@pytest.mark.parametrize("n", range(4))
def test_it(n):
    assert build(n)(1) == 2
"""


@pytest.fixture
def run(project):
    project.write("kernels.py", KERNELS)
    project.write("test_it.py", TESTS)
    # By name, since a checkout on PYTHONPATH has no entry point.
    plugins = ("-p", "kernelcache.pytest_plugin", "-p", "xdist")

    def run(*flags, **options):
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        ended = project.run("-m", "pytest", "-q", *plugins, *flags, env=env, **options)
        return [line for line in ended.stdout.splitlines() if line.startswith("kernelcache:")]

    return run


def test_it_does_nothing_until_asked(project, run):
    project.write(
        "test_it.py",
        "import sys\ndef test_it():\n  assert 'kernelcache._host.settings' not in sys.modules",
    )
    assert run() == []
    assert (
        "--kernelcache-precompile"
        in project.run(
            "-m",
            "pytest",
            "-p",
            "kernelcache.pytest_plugin",
            "--help",
            env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1},
        ).stdout
    )


def test_the_summary_covers_xdists_workers_and_the_next_run_precompiles(project, run):
    (summary,) = run("--kernelcache", "-n", 2)
    assert summary.startswith("kernelcache: 0 hits, 4 compiles")
    shutil.rmtree(project.cache)
    before, summary = run("--kernelcache-precompile")
    assert before == "kernelcache: before the tests, 4 compiled"
    assert summary.startswith("kernelcache: 4 hits, 0 compiles")
    (project.root / "kernels.py").rename(project.root / "moved.py")
    project.edit("test_it.py", "kernels", "moved")
    assert "4 failed (first kernels.build: ModuleNotFound" in run("--kernelcache-precompile")[0]


def test_pytest_below_run_gets_no_warning(project):
    # As pytest does for a plugin that was installed from a wheel.
    project.write("conftest.py", "import pytest\npytest.register_assert_rewrite('kernelcache')")
    project.write("test_it.py", "def test_it(): pass")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    assert "1 passed in" in project.run_cached("-m", "pytest", "-W", "error", env=env).stdout


def test_compile_only_fills_the_cache_and_launches_nothing(project, run):
    project.edit("test_it.py", "== 2", "is None")
    assert run("--kernelcache-compile-only", "-n", 1)[0].startswith(
        "kernelcache: 0 hits, 4 compiles"
    )
    project.edit("test_it.py", "is None", "== 2")
    assert run("--kernelcache")[0].startswith("kernelcache: 4 hits, 0 compiles")


def test_the_fixtures(project, run):
    test = """
        import pytest
        from kernels import build

        @pytest.mark.parametrize("again", range(2))
        def test_it(again, isolated_cache, assert_compiles):
            with assert_compiles(1):
                build(1), build(1)
            assert list(isolated_cache.iterdir())
    """
    project.write("test_it.py", test)
    run()
    assert not project.cache.exists()


def test_isolation_ends_with_its_block_and_a_wrong_count_says_why(tmp_path):
    kernelcache.configure(dir=tmp_path / "own")
    build = kernelcache.jit_cache(lambda n: bytes(n))
    build(1)
    with (
        testing.isolated_cache() as folder,
        pytest.raises(AssertionError, match=r"(?s)there were 2.*argument n was 1, now 2"),
        testing.assert_compiles(0),
    ):
        build(1), build(2)
    with testing.assert_compiles(1):
        build(1), build(2)
    assert not folder.exists()
