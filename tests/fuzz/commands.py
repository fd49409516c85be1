"""Runs real commands in this process, and checks what they print."""

import contextlib
import importlib
import io
import json
import os
import shutil
from pathlib import Path

import click

from kernelcache._cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
ENTRIES = [FIXTURES / "entry-v1", *sorted(FIXTURES.glob("folder-v1/entries-v1/*/*"))]

for _name in (
    "shipping.bundles",
    "cleanup",
    "entries",
    "history",
    "report",
):  # while it is instrumented
    importlib.import_module(f"kernelcache._cli.{_name}")


def empty_cache():
    cache = Path(os.environ["KERNELCACHE_DIR"])
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir()
    return cache


def _not_json(word):
    raise AssertionError(f"--json printed {word}")


def run(*args):
    """A command may fail with a message. It may not crash, nor print control characters."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        try:
            main.main(list(map(str, args)), "kernelcache", standalone_mode=False)
        except click.ClickException as failure:
            assert failure.exit_code == 1, failure
            assert failure.message.replace("\n", "").isprintable()
        except SystemExit as end:
            assert end.code == 1
    text = out.buffer.getvalue().decode()
    assert text.replace("\n", "").isprintable(), text
    if text and "--json" in args:
        return json.loads(text, parse_constant=_not_json)
    return text
