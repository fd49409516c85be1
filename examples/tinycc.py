"""A tiny library that compiles C, and knows nothing of kernelcache. adapter.py caches it."""

import pathlib
import subprocess
import tempfile


def build(name, source, level=2):
    """Returns a shared library."""
    with tempfile.TemporaryDirectory() as folder:
        output = pathlib.Path(folder, f"{name}.so")
        command = ["cc", "-x", "c", "-shared", "-fPIC", f"-O{level}", "-o", output, "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return output.read_bytes()
