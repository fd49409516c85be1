"""What a program that a compile starts will read, as far as its command line tells."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from kernelcache._inputs import compilers, programs
from kernelcache._inputs.manifest import HOST, PROGRAM, Manifest


def add(manifest: Manifest, command: Sequence[str], cwd: str, variables: Mapping[str, str]) -> None:
    words = [*command, *(word for text in command for word in re.findall(r"[\w./+-]{2,}", text))]
    if any(map(programs.FOR_THIS_HOST.search, command)):
        manifest.add(HOST, "CPU", "CPU features")
    for word in dict.fromkeys(words):
        name = os.path.join(cwd, word) if "/" in word else word
        if word != sys.executable and shutil.which(name):
            manifest.add(PROGRAM, name)
            found = programs.identify(name)
            if found.compilers or programs.C_COMPILER.search(name):
                paths = found.compilers or [name]
                compilers.add_run(manifest, paths, [*command[1:], found.scripts], cwd, variables)
