"""Everything that a call depends on apart from its arguments, as parts of a key."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kernelcache._host import releases, target
from kernelcache._inputs.files import packages
from kernelcache._inputs.process import ProcessInputs
from kernelcache._inputs.python.guards import Guards
from kernelcache._model.errors import Uncacheable, cause

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan

PYTHON = "{}.{}.{}".format(*sys.version_info) + " -O" * sys.flags.optimize
_MACHINE = os.uname().machine


class Dsl(Protocol):
    """What a scan needs from the adapter of a DSL that traces. It must not import the DSL."""

    # The opaque packages that `key_parts` accounts for.
    PACKAGES: frozenset[str]

    def add_roots(self, scan: Scan) -> None:
        """Adds the monkeypatches in the DSL."""

    def key_parts(self) -> dict[str, str]:
        """The target, the toolchain and the settings, as a shortcut's key needs them."""


class Found:
    """What a scan found. It may come from the memo of an earlier process's scan."""

    digest: str
    # Scanned arguments are parts of the key, and not of the list behind its "sources".
    arguments: dict[str, str]
    packages: set[str]
    process: ProcessInputs
    guards: Sequence[Guards]

    def __init__(self) -> None:
        self.dsls: Sequence[Any] = ()
        # Whether the call may only trace, so that its DSL's back end is a second place to hit.
        self.traces = False
        self.uncacheable: str | None = None

    def hold(self) -> bool:
        return all(map(Guards.hold, self.guards))

    def parts(self, *, of_host: bool = True) -> dict[str, str]:
        """Raises Uncacheable. Variables come with their raw values.

        Without `of_host`, the caller's key has the target and the compiler, and uses `inputs`.
        """
        if why := self.uncacheable:
            raise Uncacheable(why, quiet=not releases.may_run("scan"))  # which has warned
        try:
            parts: dict[str, str] = {}
            owned = {packages.STANDARD}
            for dsl in self.dsls:
                parts |= dsl.key_parts()
                owned |= dsl.PACKAGES
            if of_host:
                parts |= {"sources": self.digest, "python": PYTHON, "host": _MACHINE}
                parts["target"] = parts.get("target") or target.current() or "no GPU"
            for package in self.packages - owned:
                if package not in packages.COMPILERS:
                    parts[f"package {package}"] = packages.identity(package)
                elif of_host:
                    parts[f"compiler {package}"] = packages.identity(package)
            return self.process.inputs() | parts
        except Uncacheable:
            raise
        except Exception as error:
            raise Uncacheable(f"its toolchain is unknown ({cause(error)})") from None
