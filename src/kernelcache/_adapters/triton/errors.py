"""The errors that make a candidate lose, as opposed to ending the job."""

from __future__ import annotations

import re

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

PASSED_OVER = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
# ptxas ends with the same status when the disk is full, and Triton raises the same for a kill.
_OWN_TO_PTXAS = re.compile(
    r"^ptxas\b.*(?:\berror\s+:|line \d+; fatal|fatal\s+:.*(?:regist|too much|unresolved))",
    re.MULTILINE | re.IGNORECASE,
)


def is_own_fault(error: Exception) -> bool:
    if isinstance(error, PTXASError):
        return bool(_OWN_TO_PTXAS.search(str(error)))
    return isinstance(error, CompileTimeAssertionFailure)


def like(classes: list[str], text: str) -> Exception:
    error: Exception
    if PTXASError.__name__ in classes:
        error = PTXASError(text.removeprefix("PTXAS error: "))
    else:
        error = CompileTimeAssertionFailure(None, None, text.strip().rpartition("\n")[2])
        vars(error)["message"] = text
    return error
