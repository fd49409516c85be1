"""The pytest plugin. It does nothing, and imports nothing of ours, until it is asked."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

_SUMMARY = pytest.StashKey[list[Callable[[], str]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelcache")
    for flag, text in (
        ("", "cache the kernels of every supported library, and print a summary"),
        ("-precompile", "the same, but first compile in parallel what the last run needed"),
        ("-compile-only", "the same, but launch nothing: fills the cache with no GPU"),
    ):
        group.addoption(f"--kernelcache{flag}", action="store_true", help=text)


def _is_asked(options: Any) -> bool:
    return bool(
        options.kernelcache or options.kernelcache_precompile or options.kernelcache_compile_only
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before a conftest imports a kernel library."""
    if _is_asked(early_config.known_args_namespace):
        import kernelcache

        kernelcache.enable()
        early_config.add_cleanup(kernelcache.disable)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Before xdist starts its workers, which inherit the variables."""
    config = session.config
    if not _is_asked(config.option):
        return
    from kernelcache._engine import activation
    from kernelcache._engine.sinks.summary import summarise
    from kernelcache._host import environment, modes
    from kernelcache._host.settings.config import RUN_EVENTS

    activation.enable()
    stack, patch = contextlib.ExitStack(), pytest.MonkeyPatch()
    config.add_cleanup(stack.close)
    stack.callback(patch.undo)
    if config.option.kernelcache_compile_only:
        patch.setenv(environment.COMPILE_ONLY, "1")
        stack.enter_context(modes.compile_only_mode())
    if hasattr(config, "workerinput"):
        return
    said = config.stash[_SUMMARY] = []
    if hasattr(config, "cache"):
        last = config.cache.mkdir("kernelcache") / "last-run.jsonl"
        if config.option.kernelcache_precompile:
            text = _precompile(last)
            said.append(lambda: text)
        if environment.RECORD not in os.environ:
            new = last.with_suffix(f".{os.getpid()}")
            patch.setenv(environment.RECORD, str(new))
            patch.setenv(environment.RECORD_BASE, os.getcwd())
            # A run that needed no kernel leaves the list as it was.
            stack.callback(lambda: new.exists() and new.replace(last))
    elif config.option.kernelcache_precompile:
        said.append(lambda: "kernelcache: precompiling needs pytest's cacheprovider; turn it on")
    events = tempfile.NamedTemporaryFile("rb", prefix="kernelcache-run-")  # noqa: SIM115
    stack.enter_context(events)
    outer = os.environ.get(RUN_EVENTS)
    patch.setenv(RUN_EVENTS, os.pathsep.join(filter(None, [outer, events.name])))
    said.append(lambda: summarise(events))


def _precompile(last: Path) -> str:
    import sys

    from kernelcache._host import recording
    from kernelcache._host.settings.config import settings
    from kernelcache._jobs import replay, schedule

    if not last.exists():
        return "kernelcache: nothing to precompile yet; this run is recorded for the next"
    chosen = settings().target
    tasks, results = replay.plan(recording.parse(last.read_bytes())[0], [chosen] if chosen else [])
    try:
        results += [result for _, result in schedule.run(tasks, path=sys.path)]
    except schedule.NoCache as error:
        return f"kernelcache: {error}"
    statuses = [result.status for result in results]
    counts = ", ".join(
        f"{statuses.count(status)} {status}" for status in sorted({"compiled", *statuses})
    )
    failed = next((result for result in results if result.status == "failed"), None)
    first = f" (first {failed.op}: {failed.reason})" if failed else ""
    return f"kernelcache: before the tests, {counts}{first}"


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    for say in config.stash.get(_SUMMARY, []):
        terminalreporter.write_line(say())


@pytest.fixture
def isolated_cache() -> Iterator[Path]:
    """An empty kernel cache for this test. The value is its folder."""
    from kernelcache import testing

    with testing.isolated_cache() as folder:
        yield folder


@pytest.fixture
def assert_compiles() -> Any:
    """`with assert_compiles(1): ...` fails unless the block compiles that many kernels."""
    from kernelcache import testing

    return testing.assert_compiles
