import os
import signal

import pytest
from harness import HAS_GPU, Project

import kernelcache
from kernelcache._host import messages


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests marked slow too")


def pytest_configure(config):
    # A shell starts a background command with SIGINT ignored, and our programs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def memos(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "hashes"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def project(tmp_path, memos, request):
    """Tests of compilers share their digests. `project.memos = None` gives a test its own."""
    made = Project(tmp_path)
    if request.path.parent.name in ("adapters", "inputs") or request.node.get_closest_marker("dsl"):
        made.memos = memos
    yield made
    for started in made.started:
        started.stop()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Calls in this process use the same folder as `project`, and never the user's."""
    for name in [name for name in os.environ if name.startswith("KERNELCACHE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(messages, "_warned", {})
    yield tmp_path / "cache"
    kernelcache.configure(**dict.fromkeys(kernelcache._host.settings.config.Settings._fields))
