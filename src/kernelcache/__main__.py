"""The `kernelcache` command, and `python -m kernelcache`."""

import os
import sys


def main() -> None:
    # PYTHONPATH and the current folder are the job's, and may hold another `click`.
    theirs = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":")}
    given, theirs = list(sys.path), theirs | {os.path.abspath("")}
    sys.path.sort(key=lambda entry: os.path.abspath(entry) in theirs)
    from kernelcache import _cli

    if sys.argv[1:2] != ["run"]:  # other commands look at the job's libraries
        sys.path[:] = given
    _cli.main(prog_name="kernelcache")


if __name__ == "__main__":
    main()
