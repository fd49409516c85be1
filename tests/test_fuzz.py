"""The short form of tests/fuzz, and what the long form has found."""

import json
import re

import pytest
from harness import TESTS, needs

from kernelcache._engine.sinks.summary import summarise
from kernelcache._host import recording
from kernelcache._model.decoding import decode
from kernelcache._model.entry import Entry, pack
from kernelcache._model.errors import Unencodable

DEEP = b"[" * 100_000
MAIN = """
import kernelcache, probe

@kernelcache.jit_cache
def build():
    probe.compiled()
    return b"1"

probe.report(build())
"""


@needs("atheris", "numpy")
def test_a_short_fuzz_of_each_format(project):
    run = project.run(TESTS / "fuzz", "--runs=200", "--timeout=120")
    counts = re.findall(r"number_of_executed_units: (\d+)", run.stderr)
    assert [int(count) >= 200 for count in counts] == [True] * 4


@pytest.mark.parametrize("cost", [10**400, float("nan"), float("inf")], ids=["huge", "nan", "inf"])
def test_an_entry_with_a_senseless_cost_still_hits(cost, project):
    project.write("main.py", MAIN)
    project.run()
    (path,) = project.entries("result")
    header = Entry(path.read_bytes()).header._replace(cost_ms=cost)
    path.write_bytes(pack(header, {"data": b"1"}))
    run = project.run()
    assert (run.result, run.compiles, project.events()[-1]["saved_ms"]) == ("1", 0, 0)


def test_a_senseless_list_of_sources_costs_only_the_detail_of_a_reason(project):
    project.write("main.py", MAIN)
    project.run()
    (path,) = project.entries("sources")
    path.write_bytes(pack(Entry(path.read_bytes()).header, {"list": DEEP}))
    project.edit("main.py", 'b"1"', 'b"2"')
    assert (project.run().result, project.reason()) == ("2", "sources changed")


@pytest.mark.parametrize("target", ["sm_90\0", "\ud800", "9" * 200_000], ids=range(3))
def test_a_recorded_target_that_no_variable_can_hold_is_a_bad_line(target):
    found, bad = recording.parse(recording.Recorded("jit_cache", "op", target, 1, {}).line())
    assert (found, bad) == ([], {1: 'its "target" is no GPU architecture'})


def test_decoding_never_spells_out_a_range():
    with pytest.raises(Unencodable):
        decode(["partial", ["function", "builtins:max"], ["range", 0, 9, 1], ["dict"]])


def test_a_summary_outlives_senseless_lines():
    hit = {"outcome": "disk_hit", "compiled": False, "wall_ms": 1, "saved_ms": 2000}
    huge = hit | {"saved_ms": 10**400}
    assert summarise([DEEP, *(json.dumps(e).encode() for e in (huge, hit))]).endswith("2.0 s saved")
