"""The `kernelcache` command, and `python -m kernelcache`."""

import contextlib
import os
import sys


def main() -> None:
    # PYTHONPATH and the current folder are the job's, and may hold another `click`.
    given, theirs = list(sys.path), set(os.environ.get("PYTHONPATH", "").split(":"))
    with contextlib.suppress(FileNotFoundError):  # the current folder was deleted
        theirs = {os.path.abspath(entry) for entry in (*theirs, "")}
    sys.path.sort(key=lambda entry: not entry or entry in theirs)
    from kernelcache import _cli

    if sys.argv[1:2] != ["run"]:  # other commands look at the job's libraries
        sys.path[:] = given
    _cli.main(prog_name="kernelcache")


if __name__ == "__main__":
    main()
