"""A tiny library that compiles C, and knows nothing of kernelcache."""

import subprocess


def build(source, output, flags=()):
    """Compiles the file `source` to the shared library `output`."""
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", output, source], check=True)
