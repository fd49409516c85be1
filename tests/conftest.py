import os

import pytest
from harness import HAS_GPU, Project

import kernelcache
from kernelcache._runtime import messages


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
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
    kernelcache.configure(**dict.fromkeys(kernelcache._config.Settings._fields))
