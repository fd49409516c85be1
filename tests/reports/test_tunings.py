"""What the commands say of an autotuned kernel."""

import pytest
import triton_harness
from command_line import cli, data
from harness import TESTS, needs
from test_report import CHROMIUM, HOSTILE, in_chromium

from kernelcache._model.entry import Entry
from kernelcache._store.local.directory import Directory

project = triton_harness.project

TUNED = f"""
    from tuning_probe import *

    @triton.autotune(blocks(64, 128, 256) + blocks(256, num_warps=2), key=["n"])
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 128, {HOSTILE!r})
        tl.store(out + tl.arange(0, BLOCK), 111)

    fill[(1,)](Pointer(), 64)
"""


@needs("triton")
def test_candidates_are_ranked_plotted_and_not_blamed(project):
    project.program(TUNED)
    project.run()
    shown = data("show", "fill")
    winner, _, slowest, failed = shown["candidates"]
    assert (winner["is_winner"], winner["ms"], slowest["ms"]) == (True, 1 / 256, 1 / 64)
    assert "BLOCK: 64" in slowest["config"] and slowest["kernels"][0]["registers"] > 0
    assert "BLOCK: 128" in failed["config"] and HOSTILE in failed["failure"]
    assert HOSTILE in cli("show", "main.fill").partition("Candidates that failed")[2]
    assert shown["kernels"] == winner["kernels"] and "tensor<256x" in cli("show", "fill", "--ir")

    if CHROMIUM:
        cli("report", "-o", project.root / "report.html")
        page = in_chromium(project.root)
        assert (page["title"], page["active"], page["overflows"]) == (
            "kernelcache report",
            0,
            False,
        )
        assert page["kernels"] == ["main.fill"] * 3
        fast, _, slow, broken = page["candidates"]
        assert slow[1] == pytest.approx(4 * fast[1], abs=4) and fast[1] > 0 and HOSTILE in broken[0]

    # Nor where ranks share no tuning, so that no lookup is around the candidates.
    project.edit("main.py", "111", "222")
    project.run(env={"RANK": 0, "WORLD_SIZE": 2})
    assert data("stats")["recompiling"] == []
    for one in data("show", "fill")["candidates"][:2]:
        assert [row["name"] for row in data("diff", one["entry"])][:1] == ["source of main.fill"]
    assert "-    %cst = arith.constant dense<1.110000e+02>" in cli("diff", "fill", "--ir")


@needs("triton")
@pytest.mark.slow
def test_with_line_information_off_a_comment_neither_compiles_nor_tunes(project):
    project.program(TUNED)
    project.env["TRITON_DISABLE_LINE_INFO"] = "1"
    project.run()
    project.edit(
        "main.py",
        "def fill(out, n, BLOCK: tl.constexpr):",
        "def fill(out, n, BLOCK: tl.constexpr):\n    # a",
    )
    project.edit("main.py", "from tuning_probe", "# b\nfrom tuning_probe")
    again = project.run()
    assert again.compiles == 0 and "@timed" not in again.stderr


def test_a_stored_tuning_shows_what_it_has(own_cache):
    entry = Entry((TESTS / "fixtures/tuning-v1").read_bytes())
    Directory(str(own_cache)).put(entry.header.address, entry.data)
    assert "winner" in cli("show", entry.header.op)
    assert not any(one["kernels"] for one in data("show", entry.header.op)["candidates"])
