"""How a command fails."""

from __future__ import annotations

from kernelcache._host import environment
from kernelcache._host.settings import given
from kernelcache._reports.words import printable


class Failure(Exception):
    """Ends the command with status 1. Each argument is a line of the message."""

    def __init__(self, *lines: str) -> None:
        self.message = "\n".join(map(printable, lines))
        super().__init__(self.message)


def refuse_bad_variables(*settings: str) -> None:
    """A job goes on without such a setting. A command would act on what was not meant."""
    for bad in given.read().problems:
        if bad.setting in settings:
            raise Failure(environment.redactor().text(f"bad {bad.text}."))
