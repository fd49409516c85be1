"""Kinds of input, and manifests: saved, moved, old, and cheap to check."""

import json
import shutil

import pytest
from harness import TESTS

from kernelcache._inputs.manifest import inputs_in
from kernelcache.adapter import Cause, Compile, Inputs, Kind, Origin, cached

SWITCHES = {}
SWITCH = Kind("test switch", lambda name: SWITCHES[name])


class Switched(Compile):
    op = dsl = "switched"
    builds = 0

    def key(self, inputs):
        pass

    def build(self, out, inputs):
        Switched.builds += 1
        out.add("result", (state := inputs.add(SWITCH, "fast")).encode())
        return state

    def load(self, artifact):
        return artifact["result"].decode()


def test_an_adapters_own_kind_is_asked_again_before_a_hit(project):
    results = []
    for SWITCHES["fast"] in ("on", "on", "off", "on"):
        results.append((cached(Switched()), Switched.builds))
    assert results == [("on", 1), ("on", 1), ("off", 2), ("on", 2)]
    assert project.events()[2]["reason"] == "test switch fast was on, now off"


def test_an_input_that_cannot_be_read_again_has_changed():
    SWITCHES["gone"] = "on"
    (inputs := Inputs()).add(SWITCH, "gone")
    saved = inputs.saved()
    assert Inputs().restore(saved) is None
    del SWITCHES["gone"]
    assert "unreadable (KeyError" in str(Inputs().restore(saved))
    assert Inputs().restore(saved.replace(b"test switch", b"other")).cause == Cause.CHANGED
    assert Inputs().restore(saved[:-1]).cause == Cause.DAMAGED


def test_a_kind_cannot_take_the_name_of_another():
    with pytest.raises(ValueError, match="'file' already"):
        Kind("file", lambda path: "")


def test_a_tree_counts_by_the_names_and_content_of_its_files(project):
    states = [Inputs().tree(project.root / "d")]
    for name, text in [("a", "1"), ("a", "2"), ("deep/b", "")]:
        project.write(f"d/{name}", text)
        states.append(Inputs().tree(project.root / "d"))
    assert states[0] == "" and len(set(states)) == 4
    assert Inputs().tree(shutil.copytree(project.root / "d", project.base / "e")) == states[-1]


def test_a_block_with_a_memo_gets_what_earlier_ones_read(project):
    path, kept = project.write("n", "2"), {}

    def read():
        return kept.get("n") or kept.setdefault("n", path.read_text())

    def observed(memo):
        with (inputs := Inputs()).observe(memo=memo):
            read()
        return inputs

    first, again, other = observed(path), observed(path), observed("other")
    assert [one.subject for one in first.read()] == [str(path)]
    assert (again.read(), other.read()) == (first.read(), [])
    path.write_text("3")
    assert str(observed(path).changes()) == "n changed"


BESIDE = """
import pathlib, sys, backward, probe
from kernelcache.adapter import Inputs
inputs, saved = Inputs(), pathlib.Path(sys.argv[1])
if saved.exists():
    probe.report(str(inputs.restore(saved.read_bytes())))
else:
    with inputs.observe(backward.scale):
        backward.scale()
    saved.write_bytes(inputs.saved())
"""


def test_saved_inputs_follow_a_file_beside_the_code_into_another_checkout(project):
    project.write("main.py", BESIDE)
    project.write("backward.py", "def scale(): return open(__file__ + '.txt').read()")
    project.write("backward.py.txt", "2")
    project.run("main.py", saved := project.base / "saved")
    project.root = shutil.copytree(project.root, project.base / "other")
    assert project.run("main.py", saved).result == "None"
    project.write("backward.py.txt", "3")
    assert project.run("main.py", saved).result == "backward.py.txt changed"


def test_a_manifest_of_the_first_release_opens_with_origins():
    listed = inputs_in(json.loads((TESTS / "fixtures/manifest-v1").read_bytes()))
    assert {one.label: one.origin for one in listed} == {
        "file n.h": Origin.PROJECT,
        "file torch/all.h": Origin.PACKAGE,
        "toolchain file stdint.h": Origin.TOOLCHAIN,
        "compiler gcc": Origin.TOOLCHAIN,
        "variable CPATH": Origin.PROJECT,
    }


THIN = """
import sys
from kernelcache._inputs.manifest import Manifest
assert Manifest.decode(open("saved", "rb").read()).changes() is None
print(*(name for name in sys.modules if name.startswith("kernelcache._inputs")))
"""


def test_checking_files_and_variables_loads_few_modules(project):
    inputs = Inputs()
    for number in range(50):
        inputs.file(project.write(f"{number}.h", str(number)))
    inputs.file(project.root / "absent.h"), inputs.variable("HOME")
    (project.root / "saved").write_bytes(inputs.saved())
    loaded = project.run("-c", THIN).stdout.split()
    assert len(loaded) <= 6 and not any("programs" in n or "observe" in n for n in loaded), loaded
