"""An HTTP server as the remote. test_remote.py has what every kind of remote must do."""

import pytest
import servers
from harness import needs
from hosts import Fleet, checked, outcomes


@pytest.fixture
def server():
    return servers.shared("nginx")


def fleet_on(project, server, way):
    return Fleet(project, server.variables(way) | {"KERNELCACHE_REMOTE_TIMEOUT": "30"})


def test_a_server_that_wants_a_token_and_its_folders_made(project, server):
    fleet = fleet_on(project, server, "private")
    (warning,) = fleet.run("stranger", 1).warnings
    assert "401" in warning and "KERNELCACHE_HTTP_TOKEN" in warning
    jobs = [fleet.start(host, 1, 2, http_token=servers.TOKEN) for host in "abc"]
    runs = [checked(job, 1, 2) for job in jobs]
    assert (sum(run.compiles for run in runs), [run.warnings for run in runs]) == (2, [[]] * 3)
    assert server.count("leases") == 0
    listed = fleet.cli("admin", "ls", "--remote", "--json", http_token=servers.TOKEN).json()
    assert sorted(row["key"] for row in listed) == ["n=1", "n=2"]


def test_a_server_that_only_takes_put_and_delete(project, server):
    fleet = fleet_on(project, server, "bare")
    runs = [fleet.run(host, *range(5)) for host in "ab"]
    assert [(run.compiles, run.warnings) for run in runs] == [(5, []), (0, [])]
    assert server.count("leases") == 0
    fleet.run("a", 9, remote=None)
    assert fleet.cli("a", "push", "--json").json()["pushed"] == 1
    assert "PROPFIND" in fleet.cli("c", "pull", check=False).stderr
    checks = fleet.cli("c", "doctor", "--json", adapters="none").json()["checks"]
    assert [c["status"] for c in checks if c["name"] == "remote"] == ["warning", "ok"]


def test_a_lease_that_cannot_be_deleted_holds_nobody_up(project, server):
    fleet = fleet_on(project, server, "undeleting")
    (warning,) = fleet.run("a", 1).warnings
    assert "cannot delete a lease" in warning
    for path in server.files("entries"):
        path.unlink()
    assert outcomes(fleet.run("b", 1, lock_timeout=0)) == {"compiled": 1}


@needs("obstore")
def test_a_buckets_lease_is_released_without_a_bulk_delete(project):
    minio = servers.shared("minio")
    with servers.Relay(minio.port) as relay:
        Fleet(project, minio.variables(relay.port)).run("a", 1, remote_timeout=30)
    verbs = {verb for verb, _ in relay.requests()}
    assert "DELETE" in verbs and "POST" not in verbs
    assert minio.count("leases") == 0
