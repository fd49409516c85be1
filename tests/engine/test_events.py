"""Every lookup ends in one event, and every compile says why."""

import dataclasses
import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import needs

import kernelcache
from kernelcache import CompileForbidden, capture, configure, jit_cache, no_compile, subscribe
from kernelcache._model.entry import Entry

MAIN = """
import os, sys
import kernelcache, probe, config, helper

@kernelcache.jit_cache
def build(n, label=""):
    probe.compiled()
    return repr((helper.scale(n), config.TILE, config.URL, os.getenv("EXTRA"))).encode()[:4]

exec(sys.argv[1] if sys.argv[1:] else "build(1024)")
"""


@pytest.fixture
def warm(project):
    project.write("main.py", MAIN)
    project.write("helper.py", "def scale(n): return 2 * n")
    project.write("config.py", "import os\nTILE = 64\nURL = os.environb.get(b'URL', b'').decode()")
    project.run()
    assert project.reason() == "first compile"
    return project


def test_a_reason_names_the_argument_of_the_nearest_entry(warm):
    warm.run("main.py", "build(7, 'far')")
    warm.run("main.py", "build(1536)")
    assert warm.reason() == "argument n was 1024, now 1536"


@pytest.mark.parametrize(
    ("edit", "env", "reason"),
    [
        (("helper.py", "2", "3"), {}, "helper.py changed"),
        (("config.py", "64", "128"), {}, "constant config.TILE was 64, now 128"),
        (None, {"EXTRA": "1"}, "variable EXTRA is now set"),
        (None, {"KERNELCACHE_RECOMPILE": "1"}, "KERNELCACHE_RECOMPILE is set"),
    ],
)
def test_a_reason_names_what_changed(edit, env, reason, warm):
    if edit:
        warm.edit(*edit)
    warm.run("main.py", "build(1); build(1024)", env=env)
    assert warm.reason() == reason


def test_a_reason_names_the_target(warm):
    for target in ("sm_80", "sm_100a"):
        warm.run(env={"KERNELCACHE_TARGET": target})
    assert warm.reason() == "target was sm_80, now sm_100a"


def test_a_reason_tells_eviction_from_damage(warm):
    warm.entries("result")[0].write_bytes(b"")
    warm.run()
    assert warm.reason() == "the entry was damaged (it is empty)"
    warm.cli("gc", "--older-than", "0")
    warm.run()
    assert warm.reason() == "the entry was evicted"


def test_no_secret_is_stored_or_shown(warm):
    secrets = ["hunter2-extra", "hunter2-in-url", "hunter2-token"]
    env = {"EXTRA": secrets[0], "URL": f"s3://me:{secrets[1]}@host", "HF_TOKEN": secrets[2]}
    call = "build(1, os.environ['HF_TOKEN']); build(2, config.URL)"
    run = warm.run("main.py", call, env=env | {"KERNELCACHE_LOG": "1"})
    shown = run.stderr
    for path in warm.entries():
        shown += warm.cli("show", path.name, "--json").stdout
    stored = [Entry(path.read_bytes()) for path in warm.entries()]
    shown += repr([[entry.payload(name) for name in entry.sizes()] for entry in stored])
    shown += repr([path.read_bytes() for path in warm.cache.rglob("*") if path.is_file()])
    assert "variable EXTRA" in run.stderr
    assert "constant config.URL" in shown
    assert [secret for secret in secrets if secret in shown] == []


def test_an_event_has_the_totals_the_times_and_the_place(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    build = jit_cache(lambda n, dtype="bf16": bytes(n), op="demo")
    build(1), build(1)
    with capture() as events:
        build(1), build(2)
        build.cache.clear()
        build(2)
    build(3)
    rows = [(event.outcome, event.compiled, event.hits, event.misses) for event in events]
    assert rows == [
        ("memory_hit", False, 2, 1),
        ("compiled", True, 2, 2),
        ("disk_hit", False, 3, 2),
    ]
    _, compiled, loaded = events
    assert (compiled.op, compiled.dsl, compiled.key) == ("demo", "bytes", "n=2, dtype='bf16'")
    assert (compiled.pid, compiled.rank, compiled.host) == (os.getpid(), 3, os.uname().nodename)
    assert compiled.wall_ms >= compiled.compile_ms > 0 < loaded.load_ms <= loaded.wall_ms
    assert compiled.entry == loaded.entry != events[0].entry
    assert kernelcache.CompileEvent(**json.loads(json.dumps(compiled.as_dict()))) == compiled
    with pytest.raises(dataclasses.FrozenInstanceError):
        compiled.op = "other"


def test_a_sink_that_raises_or_calls_back_harms_nothing(caplog):
    build, seen = jit_cache(lambda n: bytes(n)), []
    ends = [subscribe(lambda event: 1 / 0), subscribe(lambda event: seen.append(build(9)))]
    assert (build(1), build(1)) == (b"\0", b"\0")
    for end in ends:
        end()
    build(2)
    assert (len(seen), len(caplog.messages)) == (2, 1)


def test_the_logger_gets_all_but_memory_hits(caplog):
    caplog.set_level(logging.INFO, "kernelcache")
    build = jit_cache(lambda: b"", op="demo")
    build(), build()
    (record,) = caplog.records
    assert record.getMessage().startswith("kernelcache: demo [bytes] compiled in ")
    assert record.event.reason == "first compile"


@pytest.mark.parametrize(
    ("env", "lines"),
    [
        ({}, []),
        ({"KERNELCACHE_LOG": "1"}, ["disk hit", "compiled"]),
        ({"TORCH_LOGS": "dynamo,+native_dsl_compile"}, ["disk hit", "compiled"]),
        ({"KERNELCACHE_LOG": "all"}, ["disk hit", "memory hit", "compiled"]),
    ],
)
def test_the_switches_print_one_line_for_each_event(env, lines, warm):
    script = "build(1024), build(1024), build(1); assert 'torch' not in sys.modules"
    printed = warm.run("main.py", script, env=env).warnings
    assert [line.partition("[bytes] ")[2].partition(" in ")[0] for line in printed] == lines


@needs("torch")
@pytest.mark.skipif(
    not shutil.which("tlparse", path=os.path.dirname(sys.executable)), reason="needs tlparse"
)
def test_tlparse_reads_the_artifacts(warm):
    env = {"KERNELCACHE_LOG": "1", "TORCH_TRACE": warm.base / "trace"}
    warm.run("main.py", "import torch; build(1536)", env=env)
    (log,) = (warm.base / "trace").iterdir()
    tlparse = os.path.join(os.path.dirname(sys.executable), "tlparse")
    subprocess.run([tlparse, "--strict", "--no-browser", "-o", warm.base / "out", log], check=True)
    (artifact,) = (warm.base / "out").rglob("native_dsl_compile*")
    assert json.loads(artifact.read_text())["reason"] == "argument n was 1024, now 1536"


def test_no_compile_raises_before_the_compile_with_the_reason(project):
    ran = []
    build = jit_cache(lambda n: ran.append(n) or bytes(n))
    build(1)
    build.cache_clear()
    with no_compile():
        assert build(1) == b"\0"
        with pytest.raises(CompileForbidden, match="argument n was 1, now 2"):
            build(2)
        with pytest.raises(CompileForbidden, match="argument n cannot"):
            build(object())
    assert (ran, project.events()[-1]["outcome"]) == ([1], "error")
    assert build(2) == b"\0\0"


def test_the_whole_process_can_warn_or_raise_after_warm_up(caplog):
    build = jit_cache(lambda n: bytes(n))
    build(1)
    configure(on_compile="warn")
    assert build(2) == b"\0\0"
    assert ["argument n was 1, now 2" in message for message in caplog.messages] == [True]
    configure(on_compile="error")
    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(build, 3).exception(), CompileForbidden)


def test_a_miss_among_thousands_of_entries_still_finds_the_same_arguments(project):
    main = """
        import kernelcache, sys
        SCALE = int(sys.argv[1])
        build = kernelcache.jit_cache(lambda n: bytes(SCALE))
        build(int(sys.argv[2]))
    """
    project.write("main.py", main)
    project.run("main.py", 1, 1)
    (entry,) = project.entries("result")
    for number in range(2500):
        os.link(entry, entry.with_name(f"{entry.name[:17]}{number:012x}{'0' * 52}"))
    for scale, n, reason in ((2, 1, "SCALE was 1"), (2, 7, "argument n"), (3, 7, "SCALE was 2")):
        project.run("main.py", scale, n)
        assert reason in project.reason()
    assert max(path.stat().st_size for path in project.cache.glob("hashes-v1/*")) > 100_000
