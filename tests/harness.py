"""Runs small programs in real processes, on a cache folder of their own."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
HAS_GPU = os.path.exists("/dev/nvidiactl")
_OURS = ("KERNELCACHE_", "_KERNELCACHE_", "CUTE_DSL_", "QUACK_", "TORCH_LOGS", "PYTEST_")
# Where tests/install puts the libraries that only the tests of native builds may see.
_APART = [os.path.join(sys.prefix, name) for name in ("native", "slow")]
# With this, libraries take the folder above nvcc's for the toolkit even if nvcc is a script.
CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")
# The Python of an environment with vLLM: see `tests/versions vllm`.
VLLM_PYTHON = os.environ.get("VLLM_PYTHON")
# vLLM would otherwise look for this host's outward address, and send usage statistics.
VLLM_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # or torch builds six test programs
}


def with_native_libraries(project):
    project.env["PYTHONPATH"] += "".join(f":{folder}" for folder in _APART)
    project.env["CUDA_HOME"] = CUDA_HOME
    return project


def is_installed(name):
    """A module, here or among the native libraries, or a program."""
    if name in ("nvcc", "ninja"):
        return bool(shutil.which(name))
    if name == "vllm":
        return bool(VLLM_PYTHON)
    folders = [*_APART, *sys.path]
    is_there = any(os.path.isdir(os.path.join(folder, *name.split("."))) for folder in folders)
    return is_there or ("." not in name and importlib.util.find_spec(name) is not None)


def needs(*modules):
    missing = [name for name in modules if not is_installed(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def results(self):
        """What the program passed to `probe.report`."""
        lines = self.stdout.splitlines()
        return [json.loads(line[8:]) for line in lines if line.startswith("@result ")]

    @property
    def result(self):
        (result,) = self.results
        return result

    @property
    def compiles(self):
        return self.stderr.count("@compile\n")

    @property
    def warnings(self):
        return [line for line in self.stderr.splitlines() if line.startswith("kernelcache:")]

    def json(self):
        return json.loads(self.stdout)


class Started:
    def __init__(self, command, popen=subprocess.Popen, **options):
        # Files, not pipes: a child that outlives the program must not hold up the test.
        self._streams = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        options.setdefault("stdin", subprocess.DEVNULL)
        self.process = popen(command, stdout=self._streams[0], stderr=self._streams[1], **options)

    def so_far(self):
        texts = [os.pread(s.fileno(), 1 << 26, 0).decode(errors="replace") for s in self._streams]
        return Run(self.process.poll(), *texts)

    def finish(self, check=True, timeout=400):
        try:
            self.process.wait(timeout)
        finally:
            self.stop()
        run = self.so_far()
        assert not check or run.status == 0, f"exit status {run.status}\n{run.stdout}{run.stderr}"
        return run

    def stop(self):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def is_running(pid):
    """An orphan that has ended is listed until the system's first process collects it."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    return False


def lock_waiters(cache):
    """As the kernel sees them."""
    inode = f":{(cache / 'lock').stat().st_ino} "
    return sum(
        "->" in line and inode in line for line in Path("/proc/locks").read_text().splitlines()
    )


class Project:
    """A folder of source files, and a cache folder beside it."""

    def __init__(self, base):
        self.base = base
        self.root = base / "project"
        self.cache = base / "cache"
        self.root.mkdir()
        self.started = []
        # A folder of file digests that other tests use too, so that compilers are hashed once.
        self.memos = None
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
        inherited = [path for path in os.environ.get("PYTHONPATH", "").split(":") if path]
        self.env |= {
            "PYTHONPATH": ":".join([str(TESTS), *map(os.path.abspath, inherited)]),
            # Python's own cache would miss an edit made within the second.
            "PYTHONDONTWRITEBYTECODE": "1",
            "TORCH_NO_COMPILER_WRAPPER": "1",  # or torch uses the machine's ccache
            "KERNELCACHE_DIR": str(self.cache),
            "CUTE_DSL_CACHE_DIR": str(base / "cute-cache"),
            "QUACK_HOME": str(base / "quack-home"),
        }
        if not HAS_GPU:
            self.env |= {"CUTE_DSL_ARCH": "sm_90a", "QUACK_ARCH": "90"}

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def edit(self, name, old, new):
        path = self.root / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def spawn(self, *command, env=None, **options):
        """A value of None in `env` unsets the variable."""
        merged = {k: str(v) for k, v in (self.env | (env or {})).items() if v is not None}
        options.setdefault("cwd", self.root)
        if self.memos and (cache := merged.get("KERNELCACHE_DIR", "")).startswith(str(self.base)):
            with contextlib.suppress(OSError):  # it has digests already, or the test broke it
                os.makedirs(cache, exist_ok=True)
                os.symlink(self.memos, f"{cache}/hashes-v1")
        self.started.append(Started(list(map(str, command)), env=merged, **options))
        return self.started[-1]

    def start(self, *args, **options):
        """Starts Python, on main.py unless there are arguments."""
        return self.spawn(sys.executable, *(args or ["main.py"]), **options)

    def run(self, *args, check=True, **options):
        return self.start(*args, **options).finish(check)

    def cli(self, *args, **options):
        return self.run("-m", "kernelcache", *args, **options)

    def run_cached(self, *args, **options):
        """Python, below `kernelcache run`."""
        return self.cli("run", "--", sys.executable, *(args or ["main.py"]), **options)

    def entries(self, kind=None):
        paths = sorted(self.cache.glob("entries-v1/*/[0-9a-f]*"))
        return [p for p in paths if kind is None or f'"kind":"{kind}"'.encode() in p.read_bytes()]

    def failures(self):
        """The entries that hold a compile's error."""
        return [path for path in self.entries() if b'"failure"' in path.read_bytes()]

    def events(self):
        files = self.cache.glob("events-v1/*.jsonl")
        # A writer that sees half of another's line starts with an empty one.
        lines = filter(None, (line for path in files for line in path.read_text().splitlines()))
        events = map(json.loads, lines)
        return sorted(events, key=lambda event: event["time"])

    def reason(self):
        return self.events()[-1]["reason"]
