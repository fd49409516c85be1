"""`run` and `env`: caching for a program that knows nothing of us."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
from collections.abc import Callable
from typing import NoReturn

import click

from kernelcache._engine.activation import ENABLE, SITE
from kernelcache._host import adapters, profiles, recording
from kernelcache._host.environment import (
    COMPILE_ONLY,
    DEVICE,
    HIDDEN_GPUS,
    RECORD,
    RECORD_BASE,
    SETTINGS_FILE,
    working_folder,
)
from kernelcache._host.imports import find_spec
from kernelcache._host.settings import given, parse_path, parse_target, settings_file
from kernelcache._host.settings.config import PREFIX, settings
from kernelcache._host.target import current as current_target
from kernelcache._host.target import gpu_model
from kernelcache._inputs.files import executables
from kernelcache._jobs import launch, reach
from kernelcache._model.errors import Uncacheable, cause

_DEEPGEMM_NVCC, _WITH_DEEPGEMM = "DG_JIT_NVCC_COMPILER", ("deep_gemm", "vllm", "sglang")


def variables() -> dict[str, str]:
    """What turns the cache on. PYTHONPATH is for a Python that has no kernelcache installed."""
    earlier = os.environ.get("PYTHONPATH")
    others = [entry for entry in earlier.split(os.pathsep) if entry != SITE] if earlier else []
    found = {} if (resolved := adapters.resolved()) == "[]" else {adapters.RESOLVED: resolved}
    return {ENABLE: "1", "PYTHONPATH": os.pathsep.join([SITE, *others]), **found}


def for_deepgemm() -> dict[str, str]:
    """DeepGEMM starts nvcc from C++, so it gets ours. That runs any that the user has chosen."""
    ours, chosen = executables.stand_in(), os.environ.get(_DEEPGEMM_NVCC, "")
    # DeepGEMM puts the path in a shell command without quotes.
    if not ours or ours != shlex.quote(ours) or "nvcc" not in settings().adapters:
        return {}
    is_users = chosen and os.path.basename(chosen) != executables.STAND_IN
    theirs = {executables.CHOSEN_NVCC: os.path.abspath(chosen)} if is_users else {}
    return {_DEEPGEMM_NVCC: ours, **theirs}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
@click.option("--export", is_flag=True, help='Put "export" before each line, for a shell\'s eval.')
def env(as_json: bool, export: bool) -> None:
    """Print the variables that do what `run` does, for a Dockerfile or a pod.

    A Python that has kernelcache installed does not need the PYTHONPATH.
    """
    found = variables() | (for_deepgemm() if any(map(find_spec, _WITH_DEEPGEMM)) else {})
    if as_json:
        click.echo(json.dumps(found))
        return
    for name, value in found.items():
        click.echo(f"{'export ' if export else ''}{name}={shlex.quote(value)}")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--summary", is_flag=True, help="Print hits, compiles and time saved at the end.")
@click.option("--summary-json", metavar="FILE", help="Write the run's figures to this file.")
@click.option("--bundle", metavar="FILE", help="Pack every entry that the job uses or makes.")
@click.option(
    "--record",
    type=click.Path(dir_okay=False),
    help="Add each distinct request to this file, for `precompile`.",
)
@click.option(
    "--ahead",
    metavar="RECORDING",
    help="Compile what this recording lists on idle cores, while the job starts.",
)
@click.option("--compile-only", is_flag=True, help="Fill the cache, and launch no kernel.")
@click.option(
    "--target", type=parse_target, metavar="ARCH", help="Compile for this GPU, present or not."
)
@click.option(
    "--device",
    type=profiles.named,
    metavar="GPU",
    help="Compile only, and answer the job's questions as this GPU would, such as h100.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    summary: bool,
    summary_json: str | None,
    bundle: str | None,
    record: str | None,
    ahead: str | None,
    compile_only: bool,
    target: str | None,
    device: profiles.Profile | None,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND, and cache the kernels of every Python process below it.

    \b
        kernelcache run -- python train.py

    --summary-json has the counts of `stats`, with `start`, `exit_status`, `job` and the latest
    1,000 `compiles`.
    """
    _warn_of_misspelt_variables()
    environment = launch.inherited()
    environment |= _variables_for(command, environment) | for_deepgemm()
    with contextlib.suppress(KeyError, ValueError):  # so that it holds wherever a child moves to
        if environment["KERNELCACHE_DIR"].strip():
            environment["KERNELCACHE_DIR"] = parse_path(environment["KERNELCACHE_DIR"])
    recorded = _read_recording(ahead) if ahead is not None else []
    if record:
        _prepare_recording(record)
        environment |= {RECORD: os.path.abspath(record), RECORD_BASE: working_folder()}
    if file := settings_file.search().found:
        environment[SETTINGS_FILE] = file.path
    environment |= _for_target(target, device, compile_only)
    start: Callable[[], NoReturn] = functools.partial(_become, command, environment)
    if summary or summary_json is not None or bundle is not None:
        from kernelcache._cli import run_outputs

        wanted = run_outputs.Wanted(summary, summary_json, bundle)
        wanted.check()
        start = functools.partial(run_outputs.run, wanted, command, environment, start)
    environment |= _start_ahead(recorded, environment) if recorded else {}
    if any("://" in layer for layer in settings().read_only):
        from kernelcache._store.urls import copies

        environment |= copies.begin(settings())
    if settings().read_only:
        from kernelcache._jobs import prehash

        prehash.start(environment)
    launch.restore_signals()
    start()


def _variables_for(command: tuple[str, ...], environment: dict[str, str]) -> dict[str, str]:
    ours, use = variables(), reach.use_of_pythonpath(command)
    # Setting it would change what `${PYTHONPATH:-src}` comes to.
    if use is reach.PythonPath.READ and not environment.get("PYTHONPATH"):
        del ours["PYTHONPATH"]
    is_lost = use is reach.PythonPath.REPLACED or "PYTHONPATH" not in ours
    if is_lost and (python := reach.python_without_us(command)):
        said = f"the command sets PYTHONPATH itself, so {python} will run uncached."
        click.echo(f"kernelcache: {said} {reach.INSTALL}", err=True)
    return ours


def _warn_of_misspelt_variables() -> None:
    for variable, meant in given.unknown_variables(likeness=0.85).items():
        if meant and all(problem.origin != variable for problem in given.read().problems):
            said = f"{variable} is not a setting. Did you mean {PREFIX}{meant.upper()}?"
            click.echo(f"kernelcache: {said}", err=True)


def _for_target(
    target: str | None, device: profiles.Profile | None, compile_only: bool
) -> dict[str, str]:
    if device and target and not device.fits(target):
        raise click.UsageError(f"{device.name} is {device.arch}, not {target}. Leave out --target.")
    target = target or (device.arch if device else None)
    found = {"KERNELCACHE_TARGET": target} if target else {}
    if compile_only or device:
        found[COMPILE_ONLY] = "1"
        arch = target or settings().target or current_target()
        if warning := target_warning(arch):
            click.echo(f"kernelcache: {warning}", err=True)
        if device:
            found |= HIDDEN_GPUS
        if stand_in := device or (None if _has_gpu() else profiles.of_target(arch)):
            found[DEVICE] = json.dumps(stand_in.as_dict())
    return found


def _has_gpu() -> bool:
    with contextlib.suppress(RuntimeError, Uncacheable):  # one that is unknown, or several
        return gpu_model() != "none"
    return True


def target_warning(target: str | None) -> str:
    """Why kernels that are compiled ahead for this target may not be those that a job asks for."""
    if target is None:
        return "no GPU or target is known. Name the job's GPU, as in --target sm_90a."
    if re.fullmatch(r"sm_(9\d|1\d\d)", target):
        return (
            f"on that GPU, CuTe DSL compiles for {target}a. "
            f"Use --target {target}a, unless the job sets {target} too."
        )
    return ""


def _read_recording(path: str) -> list[recording.Recorded]:
    """A job that has no recording yet must still start."""
    if path.startswith("-"):  # the name was left out
        raise click.UsageError("--ahead needs a file, as in --ahead kernels.jsonl")
    try:
        with open(path, "rb") as file:
            found, bad = recording.parse(file.read())
    except OSError as error:
        _not_ahead(f"cannot read {path!r}: {cause(error)}. Make it with --record")
        return []
    if bad and not found:
        _not_ahead(f"{path!r} is not a recording. Make one with --record")
    elif bad:
        first = f"line {min(bad)}: {bad[min(bad)]}"
        click.echo(
            f"kernelcache: skipping {len(bad)} of the lines of {path!r} ({first}).", err=True
        )
    return found


def _start_ahead(recorded: list[recording.Recorded], environment: dict[str, str]) -> dict[str, str]:
    from kernelcache._jobs import ahead, schedule

    if settings().recompile:
        _not_ahead("KERNELCACHE_RECOMPILE is set")
        return {}
    try:
        return ahead.start(recorded, environment)
    except (OSError, schedule.NoCache) as error:
        _not_ahead(str(error))
        return {}


def _not_ahead(why: str) -> None:
    click.echo(f"kernelcache: nothing is compiled ahead: {why}.", err=True)


def _prepare_recording(path: str) -> None:
    if path.startswith("-"):  # the name was left out
        raise click.UsageError("--record needs a file, as in --record kernels.jsonl")
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(1 << 16)
            found, bad = recording.parse(start)
            if bad and not found and b'{"version":' not in start:
                raise click.ClickException(
                    f"{path!r} exists and is not a recording. Give --record another file."
                )
        open(path, "ab").close()
    except OSError as error:
        raise click.FileError(path, error.strerror) from None


def _become(command: tuple[str, ...], environment: dict[str, str]) -> NoReturn:
    try:
        launch.become(command, environment)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        click.echo(f"kernelcache: cannot run {command[0]!r}: {why}.{_remedy(command)}", err=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)  # as a shell does


def _remedy(command: tuple[str, ...]) -> str:
    first = command[0]
    if re.match(r"\w+=", first):
        return " Set variables before `kernelcache run`."
    if " " in first and not os.path.exists(first):
        return " Give the command without quotes, or after `sh -c`."
    if first.endswith((".py", ".sh")):
        interpreter = "python" if first.endswith(".py") else "bash"
        return f" Name its interpreter: kernelcache run -- {interpreter} {shlex.quote(first)}"
    return ""
