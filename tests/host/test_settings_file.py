"""Settings in the project's kernelcache.toml or pyproject.toml."""

import json
import os

import pytest
from click.testing import CliRunner

from kernelcache._cli import main
from kernelcache._host.settings import given, settings_file
from kernelcache._host.settings.quantities import NO_LIMIT

KERNEL = """
    import sys, kernelcache, probe

    @kernelcache.jit_cache
    def kernel():
        probe.compiled()
        return b"kernel"

    kernel()
    probe.report("tomllib" in sys.modules or "tomli" in sys.modules)
"""


@pytest.fixture
def read(project, monkeypatch):
    """Reads the settings from a folder deep inside the project."""
    monkeypatch.delenv("KERNELCACHE_DIR")
    monkeypatch.chdir(project.write("a/b/main.py", KERNEL).parent)

    def with_file(text=None, name="kernelcache.toml"):
        if text is not None:
            (project.root / name).write_bytes(text if type(text) is bytes else text.encode())
        settings_file.search.cache_clear()
        return given.read()

    yield with_file
    monkeypatch.chdir("/")
    settings_file.search.cache_clear()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kernelcache.toml", 'dir = "kernels"\nmax_size = "2G"'),
        ("kernelcache.toml", '\ufeffDIR = "kernels"\r\nmax-size = 2147483648\r\n'),
        ("kernelcache.toml", '[tool.kernelcache]\ndir = "kernels"\nmax_size = "2G"'),
        ("pyproject.toml", '[Tool.KernelCache]\ndir = "kernels"\nmax_size = "2G"'),
        ("pyproject.toml", '[kernelcache]\ndir = "kernels"\nmax_size = "2G"'),
        ("kernelcache.toml", '[kernelcache]\ndir = "kernels"\nmax_size = "2G"'),
        ("pyproject.toml", '[ tool . "kernelcache" ]\ndir = "kernels"\nmax_size = "2G"'),
        ("pyproject.toml", '[tool]\nkernelcache = {dir = "kernels", max_size = "2G"}'),
    ],
)
def test_a_file_above_the_working_folder_counts(project, read, name, text):
    project.write("a/pyproject.toml", '[project]\ndependencies = [\n"kernelcache",\n]')
    values, origins, problems = read(text, name)
    assert values == {"dir": str(project.root / "kernels"), "max_size": 2 << 30}
    assert (set(origins.values()), problems) == ({str(project.root / name)}, [])


def test_variables_win_and_the_doctor_says_which_did(project, read, monkeypatch):
    read(f'dir = "{project.cache}"\nadapters = []\nmax_files = 50\nread_only = ["x"]\nlog = true')
    monkeypatch.setenv("KERNELCACHE_MAX_FILES", "70")
    shown = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)["settings"]
    assert shown["max_files"] == {"value": 70, "origin": "KERNELCACHE_MAX_FILES"}
    file = str(project.root / "kernelcache.toml")
    assert shown["read_only"] == {"value": [str(project.root / "x")], "origin": file}
    assert (shown["log"]["origin"], shown["verify"]["origin"]) == (file, "default")


@pytest.mark.parametrize(
    ("text", "said", "instead"),
    [
        ('max_sise = "1G"', "the nearest is max_size", {"max_size": NO_LIMIT}),
        ("max_size = 20", "max_size=20", {"max_size": NO_LIMIT}),
        ('max_size = 1G\nlog = "1"', "line 1", {"max_size": NO_LIMIT}),
        ('trusted_key = "ci.pub"', "the nearest is trusted_keys", {"trusted_keys": ("",)}),
        ('KERNELCACHE_LOG = "1"', "the nearest is log", {}),
        ('on_compile = "fail"', "allow, warn or error", {}),
        ('job = ["a"]', "expected one value", {}),
        ('remote = "redis://u:hunter2/@h"', "percent-encode", {}),
        ('[remote]\nurl = "redis://u:hunter2@h"', "expected one value", {}),
    ],
)
def test_a_mistake_is_named_with_its_file_and_deletes_nothing(project, read, text, said, instead):
    values, _, (problem,) = read(text)
    assert said in problem.message and str(project.root / "kernelcache.toml") in problem.message
    assert values == instead and "hunter2" not in problem.message


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_file_that_is_not_utf8_is_named_and_grants_nothing(read, encoding):
    values, _, problems = read('# é\ntrusted_keys = "ci.pub"\nmax_size = "1T"'.encode(encoding))
    assert "line 1 is not UTF-8" in problems[0].message
    assert (values["trusted_keys"], values["max_size"]) == (("",), NO_LIMIT)


def test_a_mistyped_folder_stops_commands_that_delete(read):
    read('cache_dir = "kernels"')
    result = CliRunner().invoke(main, ["clear", "--dry-run"])
    assert result.exit_code == 1 and "the nearest is dir" in result.output


@pytest.mark.skipif(os.geteuid() != 0, reason="gives a file to another user")
@pytest.mark.parametrize("how", ["owner", "link", "mode"])
def test_a_file_that_another_user_can_change_is_ignored(project, read, how):
    path = project.write("a/kernelcache.toml", 'read_only = "theirs"')
    if how == "link":
        path.symlink_to(path.rename(project.root / "elsewhere"))
    path.chmod(0o666) if how == "mode" else os.lchown(path, 12345, -1)
    values, _, (problem,) = read('job = "ours"')
    assert values == {"job": "ours"} and str(path) in problem.message


def test_a_job_follows_the_file_even_in_a_child_that_leaves_the_project(project, read):
    script, env = project.root / "a/b/main.py", {"KERNELCACHE_DIR": None}
    project.write("pyproject.toml", '[project]\ndependencies = ["kernelcache"]')
    assert project.run(script).result is False  # no parser was imported
    read('dir = "kernels"\nbogus = 1')
    child = f"import os, sys; os.chdir('/'); os.execv(sys.executable, [sys.executable, '{script}'])"
    run = project.run_cached("-c", child, env=env, cwd=script.parent)
    assert run.compiles == 1 and "'bogus' in" in run.warnings[-1]
    assert project.run(script, env=env).compiles == 0
    assert list(project.root.glob("kernels/entries-v1/*/*"))


def test_an_isolated_cache_has_no_layer_from_the_file(project, read):
    project.run("a/b/main.py")
    read(f'read_only = "{project.cache}"')
    program = "import runpy, kernelcache.testing as t\nwith t.isolated_cache(): import a.b.main"
    assert project.run("-c", program).compiles == 1
