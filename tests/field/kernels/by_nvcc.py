"""The program's code runs in this process, so that the tests' situations hold for it."""

import os
import subprocess
from pathlib import Path

import cfg
import in_c
import mathlib

from kernelcache._adapters.native import nvcc

in_c.count_starts(lambda words: "-ptx" in words)


def make(captured):
    def build(k=1):
        (source := Path(in_c.folder(), "fill.cu")).write_text(in_c.ON_GPU)
        flags = [f"-DN={mathlib.scaled(k) * cfg.N * captured}", f"-arch=sm_{in_c.arch()}"]
        words = [str(source), "-ptx", "-o", f"{source}.ptx", *flags]
        if os.environ.get("KERNELCACHE_DISABLE"):  # it would become nvcc
            subprocess.run(["nvcc", *words], check=True)
        else:
            nvcc.run("nvcc", words)
        return Path(f"{source}.ptx").read_bytes()

    return build


run = in_c.stored_by
