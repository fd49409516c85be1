import subprocess
from pathlib import Path

import cfg
import in_c
import mathlib

in_c.count_ninja()
RULES = """\
rule library
  command = c++ -shared -fPIC -DN={} $in -o $out
build fill.so: library fill.cc
"""


def make(captured):
    def build(k=1):
        folder = Path(in_c.folder())
        (folder / "fill.cc").write_text(in_c.ON_HOST)
        (folder / "build.ninja").write_text(RULES.format(mathlib.scaled(k) * cfg.N * captured))
        subprocess.run(["ninja", "-v"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return folder / "fill.so"

    return build


run = in_c.call
