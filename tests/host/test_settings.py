"""Settings by variable, by `configure` and by `override`."""

import os

import pytest

import kernelcache
from kernelcache import configure, jit_cache, override
from kernelcache._host.settings.config import settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(("disable", text, True) for text in ("1", "true", "Yes", " ON ")),
        *(("disable", text, False) for text in ("0", "False", "no", "")),
        ("lock_timeout", "", 300),
        ("lock_timeout", "1.5", 1.5),
        ("lock_timeout", "2m", 120),
        ("target", "SM_90a", "sm_90a"),
        ("target", "100a", "sm_100a"),
        ("max_size", "10G", 10 << 30),
        ("max_size", "10 GiB", 10 << 30),
        ("max_size", "1.5gb", 1_500_000_000),
        ("max_files", "200,000", 200_000),
        ("adapters", "Cute, flash-attn", {"cute", "flash_attention"}),
        ("adapters", "none", set()),
        ("adapters", "all,-all,dynamo", {"dynamo"}),
        ("dir", "~/x", "/home/someone/x"),
    ],
)
def test_values_are_taken_as_people_type_them(name, text, value, monkeypatch, caplog):
    monkeypatch.setenv("HOME", "/home/someone")
    with monkeypatch.context() as patch:
        patch.setenv(f"KERNELCACHE_{name.upper()}", text)
        assert getattr(settings(), name) == value
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("DISABLE", "maybe"),
        ("LOCK_TIMEOUT", "-1"),
        ("LOCK_TIMEOUT", "nan"),
        ("TARGET", "H100"),
        ("ON_COMPILE", "never"),
        ("ADAPTERS", "cutie"),
    ],
)
def test_a_bad_variable_is_named_once_and_the_job_goes_on(name, text, monkeypatch, caplog, project):
    monkeypatch.setenv(f"KERNELCACHE_{name}", text)
    build = jit_cache(lambda n: bytes(n))
    assert (build(1), build(2), len(project.entries("result"))) == (b"\0", b"\0\0", 2)
    assert len(caplog.messages) == 1
    assert f"KERNELCACHE_{name}" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("dir", "s3://b", "a URL goes in KERNELCACHE_REMOTE"),
        ("dir", "file:///mnt/kernels", "a URL goes in"),
        ("dir", '"cache"', "quotes"),
        ("dir", "'/mnt/kernels'", "quotes"),
        ("dir", "$HOME/cache", "no shell has expanded"),
        ("dir", "/scratch/${USER}/cache", "no shell has expanded"),
        ("dir", "cache # the fast disk", "comment"),
        ("read_only", "/opt/kernels:gs://b", "the URL of a file"),
        ("remote", "file:///scratch/$USER", "no shell has expanded"),
    ],
)
def test_a_path_from_an_env_file_is_refused(name, text, said, monkeypatch, caplog, project):
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.base))
    with pytest.raises(ValueError, match=said):
        configure(**{name: text})
    monkeypatch.setenv(f"KERNELCACHE_{name.upper()}", text)
    assert jit_cache(lambda: b"x")() == b"x"
    (warning,) = caplog.messages
    assert said in warning and f"KERNELCACHE_{name.upper()}" in warning
    assert not list(project.root.iterdir())


def test_a_folder_that_exists_may_have_any_name(tmp_path):
    (tmp_path / "$team's").mkdir()
    configure(dir=f"{tmp_path}/$team's/cache")
    assert settings().dir == f"{tmp_path}/$team's/cache"


def test_a_bad_argument_raises_and_changes_nothing():
    with pytest.raises(ValueError, match="KERNELCACHE_VERIFY"):
        configure(disable=True, verify="perhaps")
    with pytest.raises(TypeError, match="no setting 'folder'"):
        configure(folder="x")
    assert not settings().disable


def test_override_beats_configure_which_beats_the_variable(tmp_path):
    build = jit_cache(lambda n: bytes(n))
    configure(dir=tmp_path / "configured")
    with override(dir=tmp_path / "block"):
        build(1)
    build(2)
    configure(dir=None)
    build(3)
    for folder in ("block", "configured", "cache"):
        assert len(list((tmp_path / folder).glob("events-v1/*"))) == 1


def test_disable_keeps_memory_and_touches_no_disk(own_cache):
    configure(disable=True)
    build = jit_cache(lambda: b"x")
    assert (build(), build(), build.cache_info().misses) == (b"x", b"x", 1)
    assert not own_cache.exists()


def test_recompile_replaces_the_entry_once():
    build = jit_cache(lambda: os.urandom(16))  # true randomness is no input
    assert (old := build()) == build()
    with override(recompile=True):
        assert (new := build()) == build() != old
    assert (build(), build.cache_info().misses) == (new, 2)
    build.cache_clear()
    assert (build(), build.cache_info().misses) == (new, 0)


def test_verify_reports_and_drops_a_stale_shortcut(caplog, project):
    steady, changing = jit_cache(lambda: b"same"), jit_cache(lambda: os.urandom(16))
    _, old = steady(), changing()
    configure(verify=True)
    steady.cache_clear()
    assert (steady(), caplog.messages, project.reason()) == (b"same", [], "verified")
    changing.cache_clear()
    assert (changing() != old, len(project.entries("result"))) == (True, 1)
    assert "mismatch" in caplog.text


def test_the_target_sets_each_librarys_variable_and_separates_memory(monkeypatch):
    monkeypatch.setenv("QUACK_ARCH", "80")
    build = jit_cache(lambda: os.environ["QUACK_ARCH"].encode())
    assert build() == build() == b"80"
    with override(target="sm_100a"):
        assert os.environ["CUTE_DSL_ARCH"] == "sm_100a"
        assert os.environ["FLASH_ATTENTION_ARCH"] == "sm_100"
        assert build() == build() == b"100"
    assert (build(), build.cache_info().misses) == (b"80", 2)


def test_the_package_has_the_names_that_it_lists():
    found = {name: getattr(kernelcache, name).__name__ for name in kernelcache.__all__}
    assert list(found) == list(found.values())
    assert {"jit_cache", "enable", "CompileEvent"} <= found.keys() <= set(dir(kernelcache))
    with pytest.raises(AttributeError, match="no attribute 'jit_cached'"):
        kernelcache.jit_cached  # noqa: B018
