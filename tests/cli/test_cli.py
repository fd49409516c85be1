"""The commands that read and clean the cache, on folders that real programs filled."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from command_line import cli, data, in_terminal
from harness import Project, needs

import kernelcache
from kernelcache._model.reason import Reason

PROGRAM = """
    import sys, kernelcache, probe, helper

    @kernelcache.jit_cache
    def softmax(n, dtype="f16"):
        probe.compiled()
        return bytes(n * helper.SCALE)

    @kernelcache.jit_cache
    def softmax_backward(n):
        probe.compiled()
        return bytes(n)

    for n in sys.argv[1:] or (1024, 1536, 2048):
        softmax(int(n))
    softmax_backward(8)
"""
HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07\n\u202e\x9b\ud800 \u00e9"
REPORTING = ["stats", "why", "ls", "gc", "clear", "verify"]


def write_program(project):
    project.write("main.py", PROGRAM)
    project.write("helper.py", "SCALE = 2")


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("filled"))
    write_program(project)
    assert [project.run().compiles for _ in range(2)] == [4, 0]
    return project.cache


@pytest.fixture
def filled(project, two_runs):
    """Four compiles, then four disk hits."""
    write_program(project)
    shutil.copytree(two_runs, project.cache)
    return project


def key_of(project, arguments):
    return next(e["entry"] for e in project.events() if e["key"].startswith(arguments))


def path_of(project, arguments):
    return next(p for p in project.entries() if p.name.endswith(key_of(project, arguments)))


def test_stats_counts_and_blames_the_argument(filled):
    stats = data("stats")
    counts = [stats[name] for name in ("compiled", "disk_hits", "remote_hits", "entries")]
    assert (counts, stats["hit_rate"]) == ([4, 4, 0, 4], 0.5)
    files = [path for path in filled.cache.glob("*-v1/**/*") if path.is_file()]
    assert stats["bytes"] == sum(path.stat().st_size for path in files)
    assert stats["saved_ms"] == pytest.approx(sum(e["saved_ms"] for e in filled.events()))
    assert {f["op"]: f["compiled"] for f in stats["functions"]} == {
        "main.softmax": 3,
        "main.softmax_backward": 1,
    }
    assert stats["recompiling"] == [
        {"op": "main.softmax", "compiled": 3, "cause": "argument n", "argument": "n"}
    ]
    text = cli("stats")
    assert "50.0%" in text and "3 compiles  argument n" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("old", "new", "blamed"),
    [
        ({"argument n": "'it was 1'"}, {"argument n": "2"}, ["argument n"]),
        ({"file a/b.py": "a" * 16}, {"file a/b.py": "b" * 16}, ["a/b.py"]),
        ({}, {"variable TILE": "#" + "a" * 12}, ["variable TILE"]),
        ({"target": "1"}, {"target": "2", "argument m": "3"}, ["argument m", "target"]),
    ],
)
def test_blame_goes_by_the_cause_and_old_events_by_their_words(filled, old, new, blamed):
    (path,) = filled.cache.glob("events-v1/*")
    first, why = filled.events()[0], Reason.between(old, new)
    changed = {"cause": "changed", "changed": [change.name for change in why.changes]}
    before = {name: value for name, value in first.items() if name != "cause"}
    for lines in (
        [first | {"reason": "other words"}, *[first | changed | {"reason": "first compile"}] * 2],
        [before, before, before | {"reason": str(why)}, before | {"reason": str(why)}],
    ):
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        (function,) = data("stats")["recompiling"]
        assert (function["compiled"], function["cause"]) == (len(lines), blamed[0])
        path.write_text("".join(json.dumps(line) + "\n" for line in lines[:-1]))
        assert data("stats")["recompiling"] == []


def test_zero_restarts_the_counts_and_keeps_the_history(filled):
    assert data("stats", "--zero")["compiled"] == 4
    cli("gc")
    assert [data("stats")[name] for name in ("compiled", "disk_hits", "entries")] == [0, 0, 4]
    filled.run("main.py", "7")
    assert [data("stats")[name] for name in ("compiled", "disk_hits")] == [1, 1]
    assert len(data("why")) == 5


def test_since_takes_an_age_or_a_date(filled):
    old = filled.events()[0] | {"time": time.time() - 3 * 86400}
    (filled.cache / "events-v1/2020-01-01-other-0.jsonl").write_text(json.dumps(old) + "\n")
    sinces = ("4d", "2 days", "2001-01-01", "2999-01-01T10:00Z")
    assert [data("stats", "--since", since)["compiled"] for since in sinces] == [5, 4, 5, 0]
    assert len(data("why", "--since", "1h")) == 4


def test_torn_and_foreign_lines_are_skipped(filled):
    (path,) = filled.cache.glob("events-v1/*")
    line = path.read_bytes().splitlines()[0]
    wrong = [{"op": 3}, {"wall_ms": float("nan")}, {"time": "now"}, {"saved_ms": 1e300}]
    wrong += [{"changed": [1]}, {"changed": "n"}]
    junk = [line[:cut] for cut in range(len(line))] + [line[:90] + line, bytes(999), b"\xff\xfe"]
    junk += [b"[]", b"3", b"null", b'"op"', b"{}", b"[" * 100_000]
    junk += [json.dumps(json.loads(line) | fields).encode() for fields in wrong]
    with path.open("ab") as file:
        file.write(b"\n".join([*junk, line[:50]]))
    filled.run("main.py", "7")
    assert [data("stats")[name] for name in ("compiled", "disk_hits")] == [5, 5]
    assert len(data("why")) == 5


def test_events_from_a_later_release_count_alike(filled):
    (path,) = filled.cache.glob("events-v1/*")
    before = data("stats")["functions"]
    path.write_text("".join(json.dumps(e | {"more": 1}) + "\n" for e in filled.events()))
    assert data("stats")["functions"] == before


def test_why_shows_the_latest_reasons(filled):
    assert data("why") == [event for event in filled.events() if event["compiled"]]
    assert [event["key"] for event in data("why", "BACK")] == ["n=8"]
    (latest,) = data("why", "*.softmax", "-n", 1)
    assert latest["reason"] == "argument n was 1536, now 2048"
    assert "argument n was 1024, now 1536" in cli("why", "softmax")
    assert cli("why", "gemm") == "No compiles of gemm are recorded.\n"


def test_ls_lists_results_and_is_no_use_of_them(filled):
    for path in filled.entries():
        os.utime(path, (1e9, 1e9))
    assert {row["entry"] for row in data("ls")} == {event["entry"] for event in filled.events()}
    assert {row["kind"] for row in data("ls", "--all")} == {"result", "sources"}
    (row,) = cli("ls", "backward").splitlines()[1:]
    assert data("show", row.split()[0])["key"] == "n=8"
    cli("verify"), cli("stats")
    assert {path.stat().st_mtime for path in filled.entries("result")} == {1e9}


def test_a_key_is_a_digest_a_file_name_or_a_prefix(filled):
    key, path = key_of(filled, "n=1536"), path_of(filled, "n=1536")
    for spelling in (key, key[:8], key.upper(), path.name, path.name[:25], path):
        shown = data("show", spelling)
        assert (shown["entry"], shown["parts"]["argument n"]) == (key, "1536")
    assert shown["payloads"] == {"data": 3072}
    assert "constant helper.SCALE" in cli("show", key)
    assert key in cli("show", path.name[:16], status=1).partition("ambiguous")[2]
    for unknown in ("", "../lock", "f" * 64):
        assert "no entry" in cli("show", unknown, status=1)


def test_diff_names_the_argument_and_the_constant(filled):
    first, second = key_of(filled, "n=1024"), key_of(filled, "n=1536")
    assert data("diff", first, second) == [{"name": "argument n", "old": "1024", "new": "1536"}]
    assert data("diff", first, first) == []
    filled.edit("helper.py", "2", "3")
    filled.run("main.py", "1024")
    assert "SCALE was 2, now 3" in cli("diff", first, data("why", "*softmax")[-1]["entry"])


def test_rm_takes_whole_words_of_a_name_or_a_key(filled):
    assert "Similar functions" in cli("rm", "softmax_backward", "soft", status=1)
    cli("rm", "", status=1)
    assert len(data("ls")) == 4
    assert data("rm", key_of(filled, "n=1024")[:20])["removed_files"] == 1
    assert filled.run().compiles == 1
    cli("rm", "softmax")
    assert [row["op"] for row in data("ls", "--all")] == ["main.softmax_backward"] * 2
    assert filled.run().compiles == 3
    assert data("why")[-1]["reason"] == "the entry was evicted"


def test_verify_finds_damage_and_repair_removes_only_that(filled):
    assert data("verify")["damaged"] == []
    flipped, empty = path_of(filled, "n=1024"), path_of(filled, "n=1536")
    content = flipped.read_bytes()
    flipped.write_bytes(content[:-99] + b"\1" + content[-98:])
    empty.write_bytes(b"")
    problems = {found["problem"] for found in data("verify", status=1)["damaged"]}
    assert problems == {"its checksum is wrong", "it is empty"}
    assert "damaged: it is empty" in cli("show", empty.name, status=1)
    assert "(damaged)" in cli("ls", "-a")
    assert "2 damaged, 2 deleted" in cli("verify", "--repair")
    cli("verify")
    run = filled.run()
    assert (run.compiles, run.warnings) == (2, [])


def test_gc_by_age_count_and_size(filled):
    shutil.rmtree(filled.cache / "hashes-v1")  # memos would go before any entry
    for days, arguments in ((40, "n=1536"), (20, "n=2048"), (10, "n=1024")):
        os.utime(path_of(filled, arguments), (time.time() - days * 86400,) * 2)

    def left():
        return sorted(row["key"].partition("n=")[2] for row in data("ls"))

    assert data("gc")["removed_files"] == 0
    assert data("gc", "--older-than", "30d")["removed_files"] == 1
    assert left() == ["1024", "2048", "8"]
    (events_file,) = filled.cache.glob("events-v1/*")
    cli("gc", "--max-files", sum(path.is_file() for path in filled.cache.rglob("*")) - 1)
    assert left() == ["1024", "8"] and events_file.exists()
    assert data("gc", "--max-size", "3 KiB")["bytes"] <= 3072
    assert left() == ["8"]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (("gc", "--max-size", "lots"), "a size such as 10G"),
        (("gc", "--max-files", "-1"), "a number such as"),
        (("gc", "--older-than", "soon"), "a time such as"),
        (("gc", "--older-than", "30"), "in s, min, h, d or w"),
        (("gc", "--older-than", "1M"), "minutes or months"),
        (("gc", "--older-than", "3 months"), "in s, min, h, d or w"),
        (("gc", "--max-size", "20"), "no entry fits"),
        (("gc", "--max-files", "1"), "an entry needs"),
        (("stats", "--since", "then"), "an age such as"),
    ],
)
def test_a_bad_value_is_named(args, said):
    text = cli(*args, status=2)
    assert said in text and args[1] in text and args[2] in text


def test_gc_takes_seconds_where_they_are_plainly_meant_and_zero_as_no_limit(filled, monkeypatch):
    os.utime(path_of(filled, "n=1536"), (time.time() - 90_000,) * 2)
    assert data("gc", "--max-size", "0", "--max-files", "0")["removed_files"] == 0
    assert "too large for a limit" in cli("gc", "--max-size", "2k", status=1)
    assert data("gc", "--older-than", "86400")["removed_files"] == 1
    assert data("gc", "--older-than", "0")["files"] == 0
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "0")
    assert data("stats")["max_size"] == 0 and "with no limit" in cli("stats")


@pytest.mark.parametrize(
    ("variable", "text", "commands"),
    [
        ("KERNELCACHE_DIR", "$HOME/other", ["gc", "clear", "rm *", "verify --repair"]),
        ("KERNELCACHE_DIRR", "/other", ["clear"]),
        ("KERNELCACHE_MAX_SIZE", "20", ["gc"]),
        ("KERNELCACHE_MAXFILES", "1m", ["gc"]),
    ],
)
def test_a_mistyped_variable_stops_a_command_that_deletes(
    filled, monkeypatch, variable, text, commands
):
    default = filled.cache.rename(filled.base / "kernelcache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(filled.base))
    monkeypatch.delenv("KERNELCACHE_DIR")
    monkeypatch.setenv(variable, text)
    for command in commands:
        assert f"bad {variable}" in cli(*command.split(), status=1)
    assert len(list(default.glob("entries-v1/*/*"))) == 6


@pytest.mark.parametrize("command", ["gc --max-files 5", "rm softmax", "clear"])
def test_a_dry_run_changes_nothing_and_says_what_the_real_one_does(filled, command):
    def state():
        files = filter(os.path.isfile, filled.cache.rglob("*"))
        return {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}

    before, words = state(), command.split()
    text, dry = cli(*words, "--dry-run"), data(*words, "--dry-run")
    assert state() == before
    assert f"Would remove {dry['removed_files']} files" in text and "main.softmax " in text
    real = data(*words)
    assert dry == real | {"dry_run": True, "paths": dry["paths"]}
    assert {*dry["paths"]} == before.keys() - state().keys() != set()


@pytest.mark.parametrize("is_cache", [True, False])
def test_only_our_own_files_are_deleted(filled, is_cache):
    entry, outside = filled.entries()[0], filled.base / "outside"
    foreign = ["notes.txt", "src/a.py", entry.name, ".kernelcache-tmp-mine"]
    if is_cache:
        foreign += ["entries-v1/a", f"entries-v1/{entry.parent.name}/a", "events-v1/my.jsonl"]
    else:
        shutil.rmtree(filled.cache)
        foreign += ["lock", "evicted-v1"]
    paths = [*(filled.cache / name for name in foreign), outside / entry.name]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
        os.utime(path, (0, 0))
    link = filled.cache / "entries-v1"
    if is_cache:
        link = next(p for p in (link / f"0{digit}" for digit in range(9)) if not p.exists())
    link.symlink_to(outside)
    cli("verify", "--repair"), cli("stats", "--zero")
    cli("rm", "*", status=0 if is_cache else 1)
    cli("gc", "--older-than", "0"), cli("gc", "--max-size", "1k"), cli("clear")
    assert [path.read_text() for path in paths] == ["mine"] * len(paths)
    assert data("stats")["bytes"] == 0


def test_clear_asks_only_at_a_terminal(filled):
    assert "Delete 9 files" in in_terminal(filled, "clear", typed=b"n\n")
    assert len(filled.entries()) == 6
    assert "Removed 9 files" in filled.cli("clear").stdout
    assert [path.name for path in filled.cache.rglob("*") if path.is_file()] == ["lock"]
    assert filled.run().compiles == 4
    assert data("why")[0]["reason"] == "first compile"


def test_a_file_that_cannot_be_deleted_is_an_error(filled, monkeypatch):
    def refuse(path):
        raise OSError(30, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refuse)
        assert "cannot delete 9 files" in cli("clear", status=1)


@pytest.mark.parametrize("command", REPORTING)
def test_a_missing_or_empty_folder_is_no_error_but_a_file_is(command, own_cache):
    missing = data(command)
    assert cli(command) and not own_cache.exists()
    own_cache.mkdir()
    assert data(command) == missing
    own_cache.rmdir()
    own_cache.write_text("")
    assert "not a directory" in cli(command, status=1)


def test_a_terminal_gets_progress_and_colour_unless_no_color(filled):
    coloured = in_terminal(filled, "stats")
    assert "Reading events" in coloured and "\x1b[32m" in coloured
    assert "Deleting" in in_terminal(filled, "gc", "--max-files", "7")
    plain = in_terminal(filled, "stats", NO_COLOR="1")
    assert "Hit rate" in plain and "\x1b[0m" not in plain
    assert filled.cli("stats").stderr == ""


def test_hostile_names_stay_text(project):
    function = kernelcache.jit_cache(lambda text: b"", op=HOSTILE)
    function(HOSTILE), function("b"), function("c")
    keys = [row["entry"] for row in data("ls")]
    assert {row["op"] for row in data("ls")} == {data("why")[0]["op"]} == {HOSTILE}
    texts = [cli(*args) for args in (["stats"], ["why"], ["ls"], ["show", keys[0]])]
    texts += [cli("diff", *keys[:2]), cli("rm", "bold", status=1)]
    texts += [in_terminal(project, command) for command in ("ls", "why")]
    texts += [project.cli("ls", env={"PYTHONIOENCODING": "ascii"}).stdout]
    for text in texts:
        assert r"[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07\n\u202e" in text
        assert not any(code in text for code in ("\x1b[2J", "\x07", "\u202e", "\x9b"))


def test_a_closed_pipe_ends_quietly(filled):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kernelcache", "ls"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=filled.env)
    os.close(writer)
    assert ended.stderr == b""


@needs("cutlass")
@pytest.mark.dsl
def test_a_shortcut_is_not_counted_and_goes_with_its_entry(project):
    project.write(
        "main.py",
        """
        import probe, kernelcache, cutlass.cute as cute

        @cute.kernel
        def kernel():
            cute.printf("hello")

        @cute.jit
        def launch():
            kernel().launch(grid=(1, 1, 1), block=(32, 1, 1))

        @kernelcache.jit_cache
        def build(n):
            return cute.compile(launch)

        build(4)
        """,
    )
    assert project.run().compiles == 1
    key = key_of(project, "n=4")
    assert data("stats")["entries"] == 1
    assert [(row["entry"], row["key"]) for row in data("ls")] == [(key, "n=4")]
    assert data("show", project.entries("shortcut")[0].name)["points_to"] == key
    assert data("rm", key)["removed_files"] == 3  # with its shortcut, and its IR and PTX
    assert project.entries() == project.entries("sources")
