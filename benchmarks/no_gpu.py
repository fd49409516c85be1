"""Records a job on the GPU, compiles its kernels with the GPU hidden, and runs it from the bundle.

    python benchmarks/no_gpu.py [RECORDING]

Without a recording of the job fla, it makes one first, which takes minutes. The status is 1 if
the job compiles a Triton kernel. It still tunes, since that needs the GPU.
"""

import subprocess
import sys
import tempfile
import types
from pathlib import Path

from common import HAS_GPU
from jobs import OURS, Job


def show(_job, what, found):
    print(f"{what}: {found['seconds']:.0f} s, {dict(+found['compiles'])}")


def main(work, recording=None):
    job = Job("fla", work, types.SimpleNamespace(add=show), types.SimpleNamespace(adapters="all"))
    if recording is None:
        recording = job.recording
        job.run("recorded on the GPU", "gpu", "--record", recording)
    env = job._environment("builder", CUDA_VISIBLE_DEVICES="")
    built = subprocess.run([*OURS, "precompile", recording, "--bundle", job.bundle], env=env)
    found = job.run("a new host with the bundle", "new", KERNELCACHE_READ_ONLY=job.bundle)
    if found["compiles"]["Triton"]:
        subprocess.run([*OURS, "why"], env=job._environment("new"))
    return int(bool(built.returncode or found["compiles"]["Triton"]))


if __name__ == "__main__":
    if not HAS_GPU:
        print("This needs a GPU.")
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), *sys.argv[1:2]))
