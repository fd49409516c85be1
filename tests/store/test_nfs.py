"""Hosts that share a folder over NFS, which remembers that a file was not there."""

import pytest
from harness import lock_waiters, wait_until
from hosts import Fleet, checked, outcomes

from kernelcache._model.key import Address
from kernelcache._store.remote.backends.mount import Mount

# As Linux's client does, a host trusts "no such file" until it opens or changes that folder. Each
# process is a host, and there is no timeout.
NFS = """
import errno, os

missing = set()

def _names(path, dir_fd):
    folder = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
    parts = os.path.join(folder, os.fsdecode(path)).split("/")
    return ["/".join(parts[:n]) for n in range(2, len(parts) + 1)]

def _forget(folder):
    missing.difference_update([name for name in missing if os.path.dirname(name) == folder])

def mounted(real, changes=lambda *args: False, opens=lambda *args: False):
    def call(path=".", *args, **kwargs):
        if isinstance(path, int):
            return real(path, *args, **kwargs)
        names = _names(path, kwargs.get("dir_fd"))
        if changes(*args):
            _forget(os.path.dirname(names[-1]))
        if missing.intersection(names):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        if opens(*args):
            _forget(names[-1])
        try:
            return real(path, *args, **kwargs)
        except FileNotFoundError:
            missing.update([name for name in names if not os.access(name, os.F_OK)][:1])
            raise
    return call

def mount(set=setattr):
    creates = lambda flags, *_: flags & os.O_CREAT
    set(os, "open", mounted(os.open, creates, lambda flags, *_: not flags & os.O_PATH))
    set(os, "stat", mounted(os.stat))
    set(os, "listdir", mounted(os.listdir, opens=lambda: True))
    set(os, "mkdir", mounted(os.mkdir, lambda *_: True))
"""


@pytest.mark.parametrize("earlier", [[], [0]], ids=["a new folder", "a used folder"])
def test_four_hosts_that_wait_and_look_again_compile_once(project, earlier):
    fleet = Fleet(project)
    fleet.run("shared", *earlier)
    project.write("nfs.py", NFS)
    project.edit("main.py", "import sys,", "import nfs; nfs.mount(); import sys,")
    fleet.hold()
    hosts = [fleet.start("shared", 1) for _ in range(4)]
    wait_until(lambda: fleet.is_holding() and lock_waiters(fleet.folder("shared")) == 3)
    fleet.let_go()
    assert outcomes(*(checked(host, 1) for host in hosts)) == {"compiled": 1, "waited": 3}


def test_a_remote_on_a_mount_shows_what_another_host_has_just_put_there(tmp_path, monkeypatch):
    ours, theirs = (
        Mount(f"file://{tmp_path}/r", writes=True, checks_signatures=False) for _ in "ab"
    )
    address, nfs = Address("0" * 16, "1" * 64), {}
    exec(NFS, nfs)

    def look():
        with monkeypatch.context() as patch:
            nfs["mount"](patch.setattr)
            return ours.get_many([address])[0], ours.has(address), bool(ours.lease("name"))

    assert look() == (None, False, False)
    theirs.put(address, b"entry"), theirs.claim("name", "holder 0", None)
    assert look() == (b"entry", True, True)
