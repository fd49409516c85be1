"""Looking into a remote, taking a part of it, and trimming it."""

import os

import pytest
import servers
from harness import needs
from hosts import Fleet, reason
from test_remote import PATIENT, each_store

from kernelcache._model import entry as entries
from kernelcache._model.key import Key
from kernelcache._reports.entries.remote_tier import MAX_HEADERS
from kernelcache._store.local.directory import Directory

pytestmark = needs("obstore", "redis")


def stock(folder, op, count, size, **more):
    for n in range(count):
        key = Key(op, {"argument n": str(n), **more})
        header = entries.Header(key.address, op=op, dsl="triton", parts=key.parts)
        Directory(str(folder)).put(key.address, entries.pack(header, {"cubin": os.urandom(size)}))


@each_store
def test_list_pull_a_part_and_trim(project, kind):
    fleet = Fleet(project, servers.shared(kind).variables() | PATIENT)
    stock(fleet.folder("a"), "gemm", 3, 50_000, target="sm_90a")
    stock(fleet.folder("a"), "norm", 2, 50_000, target="sm_100a", long="x" * 5000)
    fleet.cli("a", "push")

    def rows(host, *args):
        found = fleet.cli(host, "ls", *args, "--json").json()
        return sorted((row["op"], row["key"], row["bytes"], row["target"]) for row in found)

    ours = rows("a")
    assert rows("b", "--remote") == ours and not fleet.folder("b").exists()
    figures = fleet.cli("b", "stats", "--remote", "--json").json()
    assert (figures["entries"], figures["bytes"]) == (5, sum(row[2] for row in ours))
    assert fleet.cli("b", "pull", "--target", "sm_100", "--json").json()["pulled"] == 2
    assert [row[:2] for row in rows("b")] == [row[:2] for row in ours[3:]]

    assert fleet.cli("b", "gc", "--remote", check=False).status == 2
    for limit, left in ((["--older-than", "1d"], 5), (["--max-files", "3", "-n"], 3)):
        assert fleet.cli("b", "gc", "--remote", *limit, "--json").json()["files"] == left
    assert (
        fleet.cli("b", "gc", "--remote", "--max-size", "120kb", "--json").json()["removed_files"]
        == 3
    )
    assert len(rows("b", "--remote")) == 2


@each_store
def test_a_new_hosts_miss_is_explained_by_the_remote(project, kind):
    fleet = Fleet(project, servers.shared(kind).variables() | PATIENT)
    fleet.run("a", 128)
    assert reason(fleet.run("b", 256)) == "argument n was 128, now 256"


def test_with_trusted_keys_only_a_signed_entry_explains_a_miss(project):
    fleet = Fleet(project, servers.shared("mount").variables() | PATIENT)
    fleet.cli("a", "keygen", "key")
    fleet.run("a", 128, signing_key="key")
    fleet.run("b", 64)
    assert reason(fleet.run("c", 256, trusted_keys="key.pub")) == "argument n was 128, now 256"


@pytest.mark.slow
def test_listing_a_large_remote_reads_a_bounded_number_of_headers(project):
    server = servers.shared("valkey")
    fleet = Fleet(project, server.variables() | PATIENT)
    stock(fleet.folder("a"), "gemm", MAX_HEADERS + 500, 30_000)
    stock(fleet.folder("a"), "norm", 5, 30_000)
    fleet.cli("a", "push")
    server.client.config_resetstat()
    run = fleet.cli("b", "ls", "--remote", "--json")
    assert sum(row["op"] == "gemm" for row in run.json()) == MAX_HEADERS + 500
    assert "--full" in run.stderr and "cmdstat_get" not in server.client.info("commandstats")
    assert server.client.info()["total_net_output_bytes"] < 2500 * MAX_HEADERS
    assert all(row["key"] for row in fleet.cli("b", "ls", "--remote", "norm", "--json").json())
    assert all(row["key"] for row in fleet.cli("b", "ls", "--remote", "--full", "--json").json())
