"""The `kernelcache` command."""

from __future__ import annotations

import importlib

import click

import kernelcache

# Command -> the module that defines it, loaded on demand so that `run` starts quickly.
_COMMANDS = {
    "run": "run",
    "env": "run",
    "precompile": "precompile",
    "stats": "history",
    "why": "history",
    "report": "report",
    "ls": "entries",
    "show": "entries",
    "diff": "entries",
    "gc": "cleanup",
    "rm": "cleanup",
    "clear": "cleanup",
    "verify": "cleanup",
    "doctor": "doctor",
    "bundle": "bundles",
    "import": "bundles",
    "push": "remote",
    "pull": "remote",
    "keygen": "remote",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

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
