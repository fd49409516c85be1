"""The `kernelcache` command."""

from __future__ import annotations

import importlib

import click

import kernelcache
from kernelcache._host.settings import settings_file
from kernelcache._reports.failure import Failure

# Command -> the module that defines it, loaded on demand so that `run` starts quickly.
_COMMANDS = {
    "run": "run",
    "env": "run",
    "precompile": "precompile",
    "stats": "stats",
    "why": "history",
    "report": "report",
    "ls": "entries",
    "show": "show",
    "diff": "diff",
    "gc": "cleanup",
    "rm": "cleanup",
    "clear": "cleanup",
    "verify": "cleanup",
    "doctor": "doctor",
    "bundle": "shipping.bundles",
    "import": "shipping.bundles",
    "check": "shipping.check",
    "publish": "shipping.bundles",
    "push": "shipping.remote",
    "pull": "shipping.remote",
    "keygen": "shipping.remote",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            import difflib
            import shlex

            close = difflib.get_close_matches(args[0], _COMMANDS, 1, 0.75)
            close = ["--help"] if args[0].lower() == "help" else close
            meant = close[0] if close else f"run -- {shlex.join(args)}"
            ctx.fail(f"No such command {args[0]!r}. Did you mean `kernelcache {meant}`?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Failure as failure:
            raise click.ClickException(failure.message) from None

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kernelcache.__version__, prog_name="kernelcache")
def main() -> None:
    """A compile cache for GPU kernels written in Python."""
    settings_file.search.cache_clear()  # for a program that calls several commands
