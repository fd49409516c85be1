"""`kernelcache doctor` names each fault with its remedy."""

import errno
import fcntl
import json
import os
import types

import pytest
from click.testing import CliRunner
from harness import HAS_GPU, needs

from kernelcache._cli import main
from kernelcache._reports.health import checks


@pytest.fixture
def doctor(monkeypatch):
    def run(**variables):
        with monkeypatch.context() as patch:
            for name, value in {"KERNELCACHE_ADAPTERS": "none", **variables}.items():
                patch.setenv(name, value)
            text, as_json = (CliRunner().invoke(main, ["doctor", *f]) for f in ([], ["--json"]))
        found = json.loads(as_json.stdout)
        assert text.exit_code == any(check["status"] == "fault" for check in found["checks"])
        for check in found["checks"]:
            assert bool(check["remedy"]) == (check["status"] != "ok")
            assert check["remedy"] in text.output
        by_name = {check["name"]: check for check in found["checks"]}
        return by_name | {"values": found["settings"], "text": text.output}

    return run


def test_a_healthy_machine_and_where_settings_came_from(doctor, own_cache):
    found = doctor(KERNELCACHE_MAX_SIZE="1.5gb", TORCH_LOGS="+native_dsl_compile")
    assert found["values"]["max_size"] == {"value": 15 * 10**8, "origin": "KERNELCACHE_MAX_SIZE"}
    assert found["values"]["max_files"] == {"value": 200_000, "origin": "default"}
    assert found["values"]["log"] == {"value": "on", "origin": "TORCH_LOGS"}
    assert [found[name]["status"] for name in ("permissions", "locks", "noexec")] == ["ok"] * 3
    assert "unknown" not in found["file system"]["detail"]
    assert "0 faults" in found["text"]
    assert list(own_cache.parent.iterdir()) == []


def test_bad_and_misspelt_variables(doctor):
    bad = doctor(KERNELCACHE_MAX_SIZE="huge")["settings"]
    assert bad["status"] == "fault" and "KERNELCACHE_MAX_SIZE='huge'" in bad["detail"]
    assert "KERNELCACHE_MAX_SIZE?" in doctor(KERNELCACHE_MAXSIZE="1G")["settings"]["remedy"]


def test_no_secret_is_shown(doctor):
    found = doctor(MY_TOKEN="hunter2hunter2", KERNELCACHE_LOCK_TIMEOUT="hunter2hunter2")
    assert found["settings"]["status"] == "fault" and "hunter2" not in json.dumps(found)


def test_a_folder_that_is_a_file_or_open_to_all(doctor, own_cache):
    own_cache.write_text("")
    assert "not a directory" in doctor()["permissions"]["detail"]
    own_cache.unlink()
    own_cache.mkdir()
    own_cache.chmod(0o777)
    assert "chmod o-w" in doctor()["permissions"]["remedy"]
    if os.geteuid() == 0:
        os.chown(own_cache, 12345, -1)
        assert "is not used" in doctor()["permissions"]["detail"]


def test_a_file_system_without_locks(doctor, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "fcntl", refuse)
        assert "no locks available" in doctor()["locks"]["detail"]
    monkeypatch.setattr(checks, "_mount", lambda path: ("nfs", {"rw", "nolock"}))
    assert "other hosts do not see them" in doctor()["locks"]["detail"]


def test_a_full_noexec_mount(doctor, monkeypatch):
    space = {"f_blocks": 9, "f_bavail": 0, "f_frsize": 4096, "f_flag": os.ST_NOEXEC}
    monkeypatch.setattr(os, "statvfs", lambda path: types.SimpleNamespace(**space))
    found = doctor()
    assert "kernelcache gc" in found["file system"]["remedy"]
    assert "set on the cache folder" in found["noexec"]["detail"]


def test_no_linker(doctor, tmp_path):
    assert "binutils" in doctor(PATH=str(tmp_path))["linker"]["remedy"]


@pytest.mark.skipif(HAS_GPU, reason="needs a host without a GPU")
def test_the_target(project):
    env = {"KERNELCACHE_ADAPTERS": "none", "CUTE_DSL_ARCH": None, "QUACK_ARCH": None}
    assert "no GPU and no target" in project.cli("doctor", env=env).stdout
    chosen = project.cli("doctor", env=env | {"KERNELCACHE_TARGET": "100a"}).stdout
    assert "sm_100a from KERNELCACHE_TARGET" in chosen


def cute_check(project):
    run = project.cli("doctor", "--json", env={"KERNELCACHE_ADAPTERS": "cute"}, check=False)
    (check,) = [check for check in run.json()["checks"] if check["name"] == "cute"]
    return run.status, check["detail"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("print('noise', end=''); __version__ = '9.9'", "9.9 is not among the tested releases"),
        ("__version__ = '4.9.0'", "cutlass 4.9.0: the adapter does not fit"),
        ("import some_missing_dependency", "No module named 'some_missing_dependency'"),
        ("import os; os.kill(os.getpid(), 9)", "it ends the process (Killed)"),
    ],
)
def test_a_broken_dsl_is_a_fault_and_no_crash(project, source, said):
    project.write("cutlass/__init__.py", source)
    status, detail = cute_check(project)
    assert status == 1 and said in detail


@needs("cutlass")
@pytest.mark.dsl
def test_the_real_dsl_fits(project):
    status, detail = cute_check(project)
    assert status == 0 and detail.startswith("cutlass 4.") and detail.endswith("the adapter fits")


@needs("quack")
@pytest.mark.slow
def test_a_copy_of_quack_in_torch_that_does_not_import_is_no_fault(project):
    """As with torch 2.13 and CuTe DSL 4.9."""
    project.write(
        "sitecustomize.py",
        """
        import sys
        class Finder:
            def find_spec(self, name, path=None, target=None):
                if name == "torch._vendor.quack":
                    raise AttributeError("module 'cutlass.cute.core' has no attribute 'ThrMma'")
        sys.meta_path.insert(0, Finder())
        """,
    )
    env = {"KERNELCACHE_ADAPTERS": "quack", "PYTHONPATH": f".:{project.env['PYTHONPATH']}"}
    checks = project.cli("doctor", "--json", env=env).json()["checks"]
    real, copy = (check for check in checks if check["name"] == "quack")
    assert real["detail"].endswith("the adapter fits")
    assert (copy["status"], copy["remedy"]) == ("ok", "") and "ThrMma" in copy["detail"]


def test_nobody_is_told_to_close_a_folder_like_tmp(doctor, own_cache):
    own_cache.mkdir()
    own_cache.chmod(0o1777)
    assert "chmod" not in doctor()["permissions"]["remedy"]
