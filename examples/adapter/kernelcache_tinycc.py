"""Makes `kernelcache run` cache tinycc."""

import shutil
from pathlib import Path

from kernelcache import adapter

ADAPTER = adapter.Adapter("tinycc", __name__, after="tinycc")


def install(tinycc):
    adapter.require(tinycc, "build", ["source", "output", "flags"])
    adapter.wrap(tinycc, "build", build)


def build(original, source, output, flags=()):
    if not adapter.is_on("tinycc"):
        return original(source, output, flags)
    return adapter.cached(Build(original, source, output, flags))


class Build(adapter.Compile):
    dsl = "tinycc"

    def __init__(self, original, source, output, flags):
        self.original, self.source, self.output, self.flags = original, source, output, flags
        self.op = Path(source).stem

    def key(self, inputs):
        inputs.argument("source", str(self.source))
        inputs.argument("flags", " ".join(self.flags))
        inputs.package("tinycc")

    def build(self, out, inputs):
        with inputs.observe():  # finds the compiler, the source and its headers
            self.original(self.source, out.folder / "library.so", self.flags)
        self.deliver(out.folder)

    def load(self, artifact):
        self.deliver(artifact.unpack())

    def deliver(self, folder):
        Path(self.output).unlink(missing_ok=True)  # a process may have it loaded
        shutil.copy(Path(folder, "library.so"), self.output)
