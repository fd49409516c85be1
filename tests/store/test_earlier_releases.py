"""What each earlier release left after one job, written by that release's own code.

The job compiled a Triton kernel, a CuTe kernel (whose large entry is left out) and a function that
reads a header, and then hit all three. The second release added manifests, a kernel's stages,
memos of scans, events with a job's name, and the settings file.
"""

import json
import shutil

import pytest
from harness import TESTS

from kernelcache._host import recording
from kernelcache._host.settings import given, settings_file
from kernelcache._model.entry import Entry

FIXTURES = TESTS / "fixtures"
both = pytest.mark.parametrize("release", ["release-1", "release-2"])


@both
def test_a_folder_opens_whole(project, release):
    shutil.copytree(FIXTURES / release / "folder", project.cache)
    checked = project.cli("verify", "--json").json()
    assert (checked["checked"], checked["damaged"]) == (len(project.entries()), [])
    shown = project.cli("show", "table", "--json").json()
    assert shown["sources"]["file kernels.py"] == "198054c9f1f3c908"
    assert ("tile.h" in json.dumps(shown["read"])) == (release == "release-2")
    stats = project.cli("stats", "--json").json()
    assert (stats["compiled"], stats["disk_hits"]) == (3, 3)
    assert {event["reason"] for event in project.cli("why", "--json").json()} == {"first compile"}
    assert project.cli("report", "--output", "report.html").warnings == []
    assert "kernels.ones" in (project.root / "report.html").read_text()


@both
def test_a_bundle_imports_and_its_triton_kernel_unpacks(project, release):
    imported = project.cli("import", FIXTURES / release / "job.bundle", "--json").json()
    assert imported["imported"] == {"release-1": 3, "release-2": 4}[release]
    (kernel,) = project.cli("show", "fill", "--json").json()["kernels"]
    assert (kernel["kernel"], kernel["arch"], kernel["registers"]) == ("fill", "sm_90", 8)


@both
def test_a_recording_parses(release):
    found, bad = recording.parse((FIXTURES / release / "recording.jsonl").read_bytes())
    assert ([one.kind for one in found], bad) == (["jit_cache", "triton", "jit_cache"], {})


def test_a_kernels_stages_are_readable():
    entries = (Entry(p.read_bytes()) for p in FIXTURES.glob("release-2/folder/entries-v1/*/*"))
    (stages,) = (entry for entry in entries if "ptx" in entry)
    assert b".target sm_90a" in stages.payload("ptx")


@pytest.mark.parametrize("name", ["kernelcache.toml", "pyproject.toml"])
def test_a_settings_file_means_the_same(project, monkeypatch, request, name):
    root = project.write(name, (FIXTURES / "release-2/settings.toml").read_text()).parent
    monkeypatch.delenv("KERNELCACHE_DIR")
    monkeypatch.chdir(root)
    settings_file.search.cache_clear()
    request.addfinalizer(settings_file.search.cache_clear)
    values, _, problems = given.read()
    monkeypatch.chdir("/")
    assert problems == []
    assert {name: getattr(value, "text", value) for name, value in values.items()} == {
        "dir": f"{root}/.kernels",
        "read_only": (f"{root}/job.bundle",),
        "job": "nightly",
        "disable": False,
        "recompile": False,
        "verify": True,
        "log": "all",
        "target": "sm_90a",
        "lock_timeout": 120,
        "on_compile": "warn",
        "jobs": 4,
        "max_size": 20 << 30,
        "max_files": 50000,
        "adapters": {"cute", "triton"},
        "share_tuning": ("kernels.*",),
        "full_tuning": True,
        "trust_toolchain": True,
        "remote": "file:///mnt/kernels",
        "remote_mode": "read",
        "remote_timeout": 2.5,
        "signing_key": f"{root}/ci.key",
        "trusted_keys": (f"{root}/ci.key.pub",),
    }
