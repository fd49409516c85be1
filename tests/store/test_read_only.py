"""Folders and bundles that are read in place: an image layer, a volume, a file in a wheel."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from harness import TESTS
from hosts import Fleet, checked, outcomes, reason

import kernelcache
from kernelcache._host.settings.config import settings

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
each_form = pytest.mark.parametrize("form", ["folder", "bundle"])
NOBODY = 65534


@pytest.fixture
def fleet(project):
    return Fleet(project)


def layer(fleet, form, *numbers, name="layer"):
    """Built in one place, and moved to another."""
    fleet.run(name, *numbers)
    path = fleet.project.base / name
    if form == "bundle":
        fleet.cli(name, "bundle", path)
    else:
        fleet.folder(name).rename(path)
    return path


def state(path):
    return {p: (p.stat().st_mtime_ns, p.stat().st_ctime_ns) for p in (path, *path.rglob("*"))}


def test_layers_are_read_in_place_and_never_written(fleet):
    folder, packed = layer(fleet, "folder", 1, name="one"), layer(fleet, "bundle", 2, name="two")
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))  # a hit in the cache folder would touch these
    before = state(folder), state(packed)
    run = fleet.run("a", 1, 2, 3, read_only=f"{folder}::{packed}")
    assert (outcomes(run), run.warnings) == ({"disk_hit": 2, "compiled": 1}, [])
    assert (state(folder), state(packed)) == before
    assert len(fleet.entries("a")) == 2  # the third kernel, and the list of its sources


@as_root
@each_form
def test_another_user_with_no_writable_folder_hits(fleet, form):
    built = layer(fleet, form, 1, 2)
    with tempfile.TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        (shutil.copytree if form == "folder" else shutil.copy)(built, f"{public}/layer")
        Path(public, "kernels.py").write_text((fleet.project.root / "kernels.py").read_text())
        shutil.copy(TESTS / "probe.py", public)
        Path(public, "main.py").write_text(
            # This interpreter may lie where others cannot read, so it imports first.
            "import ctypes, os, logging, kernels, kernelcache._store.shared\n"
            "import kernelcache._functions.function, kernelcache._inputs.python.plan\n"
            "import kernelcache._model.event\n"
            f"os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})\n"
            "kernels.main([1, 2])\n"
        )
        closed = {"HOME": None, "XDG_CACHE_HOME": None, "TMPDIR": public, "dir": None}
        started = fleet.start(
            "b", script=f"{public}/main.py", read_only=f"{public}/layer", **closed
        )
        run = checked(started, 1, 2)
    assert (outcomes(run), run.warnings) == ({"disk_hit": 2}, [])


def test_a_wheel_adds_its_bundle_to_the_users_layers(fleet):
    users, shipped = layer(fleet, "folder", 1, name="users"), layer(fleet, "bundle", 2)
    fleet.project.write(
        "wheel.py",
        f"""
        import pathlib, kernelcache, kernels
        kernelcache.configure(read_only=pathlib.Path({str(shipped)!r}))
        kernels.main([1, 2])
        """,
    )
    assert checked(fleet.start("a", script="wheel.py", read_only=users), 1, 2).compiles == 0


def test_layers_add_up(monkeypatch):
    monkeypatch.setenv("KERNELCACHE_READ_ONLY", "/a:/b")
    kernelcache.configure(read_only="/c")
    kernelcache.configure(read_only=[Path("/d:e"), "/a"])
    with kernelcache.override(read_only="/f"):
        assert settings().read_only == ("/a", "/b", "/c", "/d:e", "/f")
    kernelcache.configure(read_only=None)
    assert settings().read_only == ("/a", "/b")
    with pytest.raises(ValueError, match=r"read_only=3.*expected a path"):
        kernelcache.configure(read_only=3)


@each_form
def test_damage_in_a_layer_costs_one_compile_and_one_warning(fleet, form):
    path = layer(fleet, form, 1, 2, 3)
    for file in [path] if form == "bundle" else path.glob("entries-v1/*/*"):
        file.write_bytes(file.read_bytes().replace(b"kernel 1", b"x" * 8).replace(b"l 2", b"l 7"))
    run = fleet.run("a", 1, 2, 3, read_only=path)
    assert outcomes(run) == {"compiled": 2, "disk_hit": 1}
    assert len(run.warnings) == 1 and str(path) in run.warnings[0]
    assert f"the entry in {path} is damaged" in reason(run)
    again = fleet.run("a", 1, 2, 3, read_only=path)
    assert (again.compiles, again.warnings) == (0, [])


def test_a_missing_layer_is_named_and_the_next_one_serves(fleet):
    run = fleet.run("a", 1, 2, read_only=f"/no/such/volume:{layer(fleet, 'folder', 1, 2)}")
    assert run.compiles == 0
    assert len(run.warnings) == 1 and "/no/such/volume: no such file" in run.warnings[0]


@as_root
@each_form
def test_a_layer_that_anyone_can_write_is_refused(fleet, form):
    path = layer(fleet, form, 1)
    os.chown(path, NOBODY, NOBODY)
    path.chmod(0o777)
    run = fleet.run("a", 1, read_only=path)
    assert run.compiles == 1 and "world-writable" in run.warnings[0]


@each_form
def test_a_miss_is_explained_by_the_layer_that_should_have_served(fleet, form):
    path = layer(fleet, form, 1, 2)
    assert "argument n was" in reason(fleet.run("a", 3, read_only=path))
    fleet.project.edit("kernels.py", "0.01", "0.02")
    assert "kernels.py changed" in reason(fleet.run("b", 2, read_only=path))


def test_a_bundle_that_changes_under_a_running_job(fleet):
    layer(fleet, "bundle", 1, 2, name="old")
    layer(fleet, "bundle", 3, name="new")
    fleet.project.write(
        "long.py",
        """
        import os, kernels
        kernels.kernel(1)
        os.truncate("../old", 100)
        kernels.kernel(2)
        os.replace("../new", "../old")
        kernels.main([1, 2, 3])
        """,
    )
    run = checked(fleet.start("a", script="long.py", read_only="../old"), 1, 2, 3)
    assert (run.compiles, len(run.warnings)) == (1, 1)
