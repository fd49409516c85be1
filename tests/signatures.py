"""Records the parameters of all that the adapters hook, in the release that this Python has.

    python tests/signatures.py PACKAGE

It updates signatures.json, with which a vendor's build is compared. `tests/versions --signatures`
runs it on each release.
"""

import contextlib
import importlib
import inspect
import json
import os
import subprocess
import sys

from kernelcache._engine import hooks
from kernelcache._host import adapters, imports, releases, signatures


def hooked_by(adapter):
    """Place -> parameters, of each function that the adapter asks for or wraps as it installs."""
    found, require, wrap = {}, hooks.require, hooks.wrap

    def note(function):
        function = inspect.unwrap(function) if inspect.isroutine(function) else None
        place = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
        if function and (parameters := signatures.parameters_of(signatures.find(place))):
            found.setdefault(place, parameters)

    def noting_require(*args, **kwargs):
        note(result := require(*args, **kwargs))
        return result

    def noting_wrap(owner, name, *args, **kwargs):
        note(getattr(owner, name))
        return wrap(owner, name, *args, **kwargs)

    hooks.require, hooks.wrap = noting_require, noting_wrap
    import kernelcache

    # Those of other adapters' libraries would only take time to import.
    kernelcache.enable()
    seen = {name for one in adapters.table().values() if one is not adapter for name in one.after}
    seen -= set(adapter.after)
    while (waiting := [one for one in imports._hooks if one not in seen]) or hooks.FirstUse.waiting:
        seen.update(waiting)
        for deferred in [] if waiting else list(hooks.FirstUse.waiting):  # its modules are there
            deferred.install()
        for name in waiting:
            if name.startswith(tuple(releases.tested_by(adapter.name))) or name in adapter.after:
                with contextlib.suppress(ImportError, AttributeError):  # not in this release
                    importlib.import_module(name)
    return found


def update(everything, name, package):
    found, table = hooked_by(adapters.table()[name]), everything.setdefault(name, {})
    release = releases.release_of(releases.version_of(package), releases.TESTED[name][package])
    if not release:
        print(f"{name} is not tested on this {package}", flush=True)
        return
    for place in {*table, *found}:
        if place.replace(":", ".").startswith(f"{package}."):
            seen = {text: {*them} - {release} for text, them in table.pop(place, {}).items()}
            if place in found:
                seen.setdefault(found[place], set()).add(release)
            if seen := {text: sorted(them) for text, them in sorted(seen.items()) if them}:
                table[place] = seen


def text_of(everything):
    """A line for each function."""
    blocks = [
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(
            f"  {json.dumps(place)}: {json.dumps(table[place])}" for place in sorted(table)
        )
        + "\n}"
        for name, table in sorted(everything.items())
    ]
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def main(package, name=None):
    if name is None:  # a process for each adapter, since hooks cannot be taken back
        for name, packages in releases.TESTED.items():
            if next(iter(packages)) == package != "python":
                subprocess.run([sys.executable, __file__, package, name], check=True)
        return
    os.environ |= {"KERNELCACHE_ADAPTERS": name, "KERNELCACHE_UNTESTED": "1"}
    update(everything := signatures.recorded(), name, package)
    with open(signatures.PATH, "w") as file:
        file.write(text_of(everything))
    os._exit(0)  # a library's threads may never end


if __name__ == "__main__":
    main(*sys.argv[1:])
