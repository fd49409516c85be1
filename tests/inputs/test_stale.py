"""The short form of `python tests/stale`, which compares generated programs with uncached runs."""

import json
import shutil
from pathlib import Path

import pytest
from harness import TESTS, needs

import kernelcache

pytestmark = needs("cutlass", "tvm_ffi")


def search(project, programs, dsl, **options):
    arguments = "--seed", 1, "--programs", programs, "--dsl", dsl
    run = project.run(TESTS / "stale", *arguments, check=False, **options)
    assert run.stdout, run.stderr
    return run, json.loads(run.stdout.splitlines()[-1])


@pytest.mark.dsl
def test_generated_programs_give_the_same_results_with_the_cache(project):
    run, counts = search(project, 6, dsl=3)
    assert run.status == 0, run.stdout
    assert counts["runs with a shortcut hit"] >= 5
    assert counts["runs served by a memo"] >= 3
    assert counts["edits that changed the result"] >= 15


def test_a_scan_that_overlooks_numbers_is_found_out(project):
    copy = project.base / "weakened" / "kernelcache"
    shutil.copytree(Path(kernelcache.__file__).parent, copy)
    values = copy / "_inputs/python/scan/__init__.py"
    values.write_text(
        values.read_text().replace("if kind is int:", "if kind is int and (value := 1):")
    )
    run, counts = search(
        project, 2, 0, env={"PYTHONPATH": f"{copy.parent}:{project.env['PYTHONPATH']}"}
    )
    assert (run.status, counts["broken programs"]) == (1, 0)
    assert counts["differences"] > 0
