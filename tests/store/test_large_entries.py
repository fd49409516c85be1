"""Large entries stream, and one that is slow or refused holds up no other."""

import hashlib
import os
import shutil

import pytest
import servers
from harness import needs, wait_until
from hosts import Fleet, outcomes, reason

from kernelcache._model import blob
from kernelcache._model.entry import MAX_IN_MEMORY, Entry, Header, pack
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Key
from kernelcache._store.local.directory import Directory

MIB = 1 << 20
ADDRESS = Key("family", {}).address
# `sized.py 5 9` asks for results of 5 and 9 bytes, and reports the outcomes.
SIZED = """
    import sys, kernelcache, probe

    @kernelcache.jit_cache
    def kernel(size):
        probe.compiled()
        return b"k" * size

    with kernelcache.capture() as events:
        for size in map(int, sys.argv[1:]):
            result = kernel(size)
            assert result.count(b"k") == len(result) == size
    probe.report({"events": [event.as_dict() for event in events]})
"""
# A compiler that leaves a file, so that the job itself holds nothing.
IN_A_FILE = """
    import hashlib, sys, probe
    from kernelcache import adapter

    def digest(path):
        with open(path, "rb") as file:
            state = hashlib.md5()
            while chunk := file.read(1 << 20):
                state.update(chunk)
        return state.hexdigest()

    class Weights(adapter.Compile):
        op, dsl = "weights", "test"

        def key(self, inputs):
            inputs.argument("mib", sys.argv[1])

        def build(self, out, inputs):
            probe.compiled()
            with open(out.folder / "weights", "wb") as file:
                file.writelines(n.to_bytes(4, "big") * (1 << 18) for n in range(int(sys.argv[1])))
            return digest(file.name)

        def load(self, artifact):
            return digest(artifact.unpack() + "/weights")

    probe.report(adapter.cached(Weights()))
"""
# Runs Python, and reports the most memory that it or any process that it started has held.
MEASURED = """
import ctypes, os, resource, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER, so that the detached helpers count
status = subprocess.run([sys.executable, *sys.argv[1:]]).returncode
try:
    while os.wait():
        pass
except ChildProcessError:
    print("@peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=sys.stderr)
sys.exit(status)
"""


@pytest.fixture
def fleet(project):
    project.write("sized.py", SIZED)
    project.write("weights.py", IN_A_FILE)
    return Fleet(project)


def sized(fleet, host, *sizes, **settings):
    return fleet.start(host, *sizes, script="sized.py", **settings).finish()


def measured(fleet, host, *args, **settings):
    """The run, and its peak in MB."""
    run = fleet.project.run("-c", MEASURED, *args, env=fleet.variables(host, **settings))
    peak = int(run.stderr.rpartition("@peak ")[2]) / 1e6
    print(f"{peak:5.0f} MB", *args, *settings)
    assert [text for text in run.warnings if "Uploads go on" not in text] == []
    return run, peak


@needs("obstore", "cryptography")
@pytest.mark.parametrize(
    ("mib", "most"), [(96, 85), pytest.param(2048, 200, marks=pytest.mark.slow)]
)
def test_a_large_entry_is_never_held_in_memory(fleet, mib, most):
    fleet.cli("ci", "keygen", "key")
    fleet.project.env |= {"KERNELCACHE_TRUSTED_KEYS": "key.pub", "KERNELCACHE_REMOTE_TIMEOUT": "30"}

    def step(host, *args, **settings):
        command = args if args[0] == "weights.py" else ("-m", "kernelcache", *args)
        run, peak = measured(fleet, host, *command, **settings)
        assert peak < most, args
        return run

    def hits(**settings):
        run = step("new", "weights.py", mib, **settings)
        shutil.rmtree(fleet.folder("new"))
        return (run.compiles, run.result) == (0, first.result)

    minio = servers.shared("minio").variables()
    first = step("ci", "weights.py", mib, signing_key="key", **minio)
    step("ci", "bundle", "large.bundle")
    for command in ("ls", "verify", "import"):
        step("admin", command, "large.bundle")
    if mib < 1024:
        return
    assert hits(**minio)
    for command in (
        ["verify"],
        ["check", "large.bundle"],
        ["show", "weights"],
        ["ls", "--resources"],
    ):
        step("admin", *command)
    registry = servers.shared("registry")
    step("ci", "publish", "large.bundle", registry.url())
    assert hits(read_only=registry.url())
    for kind in ("nginx", "mount"):
        remote = servers.shared(kind).variables()
        assert "Pushed 1 entry" in step("admin", "push", **remote).stdout
        assert "Pulled 1 entry" in step(kind, "pull", **remote).stdout
        shutil.rmtree(fleet.folder(kind))
        fleet.cli("admin", "gc", "--remote", "--older-than", "1s", **remote)
    fleet.cli("admin", "gc", "--remote", "--older-than", "1s", **minio)
    shutil.rmtree(fleet.project.base)


@pytest.mark.slow
def test_a_large_result_is_held_once(fleet):
    for compiles in (1, 0):
        run, peak = measured(fleet, "a", "sized.py", 128 * MIB)
        assert run.compiles == compiles and peak < 128 + 70


def large_entry(folder):
    payloads = {"text": b"ir " * 5 * MIB, "code": os.urandom(MAX_IN_MEMORY + 3), "last": b"!"}
    directory = Directory(str(folder))
    directory.put(ADDRESS, pack(Header(ADDRESS), payloads, ["text"]))
    return payloads, directory, folder / directory.relative(ADDRESS)


def test_a_large_entry_has_the_format_of_a_small_one(tmp_path):
    payloads, directory, path = large_entry(tmp_path)
    stored = path.read_bytes()
    assert hashlib.sha256(stored[:-34]).digest() == stored[-34:-2]
    for entry in (Entry(directory.get(ADDRESS)), Entry(stored)):
        assert {name: entry.payload(name) for name in entry.sizes()} == payloads
        assert entry.with_signature(b"abc")[:] == stored[:-2] + b"\0\3abc"
    code = Entry(directory.get(ADDRESS)).view("code")
    for at in (0, blob.CHUNK - 4, len(code) - 9):
        assert code.find(payloads["code"][at : at + 9]) == at


@pytest.mark.parametrize("change", ["overwritten", "cut"])
def test_what_changes_after_its_checksum_was_taken_is_not_returned(tmp_path, change):
    _, directory, path = large_entry(tmp_path)
    entry = Entry(directory.get(ADDRESS))
    with path.open("r+b") as file:
        file.seek(5 * MIB)
        file.write(bytes(32)) if change == "overwritten" else file.truncate()
    for read in (lambda: entry.payload("code"), lambda: Entry(directory.get(ADDRESS))):
        with pytest.raises(BadEntry):
            read()


def through(server, relay):
    if isinstance(server, servers.Nginx):
        return {"remote": server.url(plain=True, port=relay.port)}
    return server.variables(relay.port)


@needs("obstore", "redis")
@pytest.mark.parametrize(
    "kind", ["valkey", *(pytest.param(k, marks=pytest.mark.slow) for k in ("minio", "nginx"))]
)
def test_a_download_that_is_moving_outlasts_the_time_limit_and_serves_every_rank(fleet, kind):
    server, sizes = servers.shared(kind), [24 * MIB, *range(1, 21)]
    sized(fleet, "first", *sizes, remote_timeout=30, **server.variables())
    with servers.Relay(getattr(server, "plain_port", server.port), rate=6e6) as relay:
        remote = through(server, relay) | {"remote_timeout": 2}
        ranks = [fleet.start("new", *sizes, script="sized.py", **remote) for _ in range(2)]
        runs = [rank.finish() for rank in ranks]
    assert [(run.compiles, run.warnings) for run in runs] == [(0, [])] * 2
    assert sum(relay.received) < 30 * MIB


def test_an_entry_that_the_server_will_not_send_costs_only_itself(fleet):
    server = servers.shared("nginx")
    events = sized(fleet, "first", 1, 2, 3, **server.variables()).result["events"]
    with servers.Relay(server.plain_port, ignores=f"/{events[0]['entry']}".encode()) as relay:
        silent = sized(fleet, "a", 1, 2, 3, remote_mode="read", **through(server, relay))
    (path,) = (path for path in server.files("entries") if path.name == events[0]["entry"])
    path.unlink()
    path.symlink_to(path)  # nginx answers 403
    refused = sized(fleet, "b", 1, 2, 3, remote_mode="read", **server.variables())
    for run, why in ((silent, "no answer"), (refused, "403")):
        assert (outcomes(run), len(run.warnings)) == ({"compiled": 1, "remote_hit": 2}, 1)
        assert why in reason(run)


def test_an_upload_that_is_refused_loses_no_other(fleet):
    server, sizes = servers.shared("nginx"), [12 * MIB, *range(1, 6)]
    remote = server.variables("modest") | {"remote_timeout": 30}
    (warning,) = sized(fleet, "a", *sizes, **remote).warnings
    assert "413" in warning
    assert outcomes(sized(fleet, "b", *sizes[1:], **remote)) == {"remote_hit": 5}
    pushed = fleet.cli("a", "push", "--force", "--json", check=False, **remote).json()
    assert (pushed["pushed"], len(pushed["left_out"])) == (6, 1)


@needs("obstore")
def test_the_exit_waits_for_a_slow_upload_and_the_others_pass_it(fleet):
    server = servers.shared("minio")
    with servers.Relay(server.port, rate=1e6) as relay:
        job = fleet.start("a", 5 * MIB, 1, 2, script="sized.py", **server.variables(relay.port))
        folder = server.folder / "data/kernels" / server.path
        wait_until(lambda: len(list(folder.glob("entries-v1/*/*"))) >= 3)
        assert sum(map(len, relay.sent)) < 5 * MIB
        assert job.finish().warnings == []
        assert len(list(folder.glob("entries-v1/*/*"))) == 4


@pytest.mark.slow
def test_a_download_that_trickles_is_not_awaited_for_ever(fleet):
    server = servers.shared("nginx")
    sized(fleet, "first", 40 * MIB, **server.variables())
    with servers.Relay(server.plain_port, rate=2e6) as relay:
        limits = {"remote_timeout": 1, "lock_timeout": 0, "remote_mode": "read"}
        run = sized(fleet, "a", 40 * MIB, **limits, **through(server, relay))
    assert run.compiles == 1 and "KERNELCACHE_LOCK_TIMEOUT" in run.warnings[0]
