"""A cache folder of the first release is still understood. It has one file of each kind."""

import json
import shutil

import pytest
import tunings
from harness import TESTS, needs

from kernelcache._engine import failures
from kernelcache._host.settings import config
from kernelcache._inputs import files
from kernelcache._inputs.files import digests
from kernelcache._model import key
from kernelcache._model.entry import Entry
from kernelcache._store import signing
from kernelcache._store.local import evicted, tally
from kernelcache._store.local.directory import Directory
from kernelcache._tuning import tuner, tuning

# Its secret half was thrown away.
SIGNER = "kernelcache-public-c7a47374e64c8dcdfb6bb0c927e1b6f45b9143c43421585d0d936a1f2f424b0c"


@pytest.fixture(autouse=True)
def folder(own_cache, monkeypatch):
    monkeypatch.setattr(key, "RULES", "1")  # which retires keys, and is no part of a format
    return Directory(str(shutil.copytree(TESTS / "fixtures/folder-v1", own_cache)))


def test_a_shortcut_has_its_sources_and_its_entry_is_known_as_evicted(project, folder):
    (path,) = project.entries("shortcut")
    shown = project.cli("show", path.name, "--json").json()
    assert (shown["op"], shown["key"], shown["target"]) == ("cute_kernels.build", "k=3", "sm_90a")
    assert shown["sources"]["file cute_kernels.py"] == "23c0e040ab44fe3e"
    shortcut = Entry(path.read_bytes())
    assert json.loads(shortcut.payload("state"))["parameters"][0][0] == "x"
    assert evicted.has(folder, shortcut.header.points_to)
    assert not evicted.has(folder, shortcut.header.address)


def test_a_tuning_result_is_a_hit(monkeypatch):
    monkeypatch.setattr(tuning, "gpu_model", lambda: "none")
    found = tunings.tuned("kernels.fill", None, dict, "triton", "64")
    assert found == {"BLOCK": 32}


def test_a_tuning_lists_its_candidates_and_a_failure_keeps_its_text():
    tuned, failed = (
        Entry((TESTS / f"fixtures/{name}-v1").read_bytes()) for name in ("tuning", "failure")
    )
    table = tuner.Table.decode(tuned.payload("candidates"))
    assert (table.winner, [one.ms for one in table.candidates]) == (1, [1 / 16, 1 / 32, None])
    assert table.candidates[2].failure.endswith("too wide") and table.may_wait == ""
    error = failures._builtin_like(**json.loads(failed.payload("failure")))
    assert str(error).endswith("too wide")


@needs("cryptography")
def test_a_signature_holds_for_its_signer_only(folder):
    entry = Entry(folder.get(key.Key("kernels:signed", {"argument n": "1"}).address))
    own, other = (
        signing.Keys(config.Settings(trusted_keys=(public,))).objection(entry)
        for public in (SIGNER, signing.generate()[1])
    )
    assert (entry.payload("data"), own) == (b"signed", None)
    assert "not trusted" in other


def test_events_are_counted_from_the_mark_in_the_lock_file(project, folder):
    assert tally.read(folder) == (7000, 6, 1767225600, 9000, 8, 1767225602)
    stats = project.cli("stats", "--json").json()
    names = ("compiled", "disk_hits", "remote_hits", "waited", "errors", "saved_ms")
    assert [stats[name] for name in names] == [2, 1, 1, 1, 1, 2197.5]
    told = [event for event in project.events() if event["reason"]]
    assert len(told) == 4
    assert project.cli("why", "--json").json() == told


def test_a_memo_stands_for_a_large_file():
    state = files.Signature(inode=7, size=2 << 20, mtime=8, ctime=9)
    found = digests.of_listing([("ptxas", "/opt/cuda/ptxas", state)])
    assert found == "5f2529847fe877f696654f769adf92cbc52325a2ed1c17202cb95af33ca6f066"
