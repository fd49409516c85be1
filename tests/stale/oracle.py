"""Checks each use of a scan's memo against a real scan."""

import sys

RECALLED = "@recalled"


def install():
    from kernelcache._inputs.python import memo
    from kernelcache._inputs.python.reachable import PythonInputs

    recall = memo.recall

    def checked(name, roots, find_dsls):
        if found := recall(name, roots, find_dsls):
            named = {f"root {index}": root for index, root in enumerate(roots)}
            scanned = PythonInputs(named, find_dsls)
            assert not scanned.uncacheable, scanned.uncacheable
            assert (found.parts(), found.arguments) == (scanned.parts(), scanned.arguments)
            print(RECALLED, file=sys.stderr, flush=True)
        return found

    memo.recall = checked
