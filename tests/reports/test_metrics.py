"""`stats --prometheus`, `--job`, and what commands show of layers."""

import json
import time

import servers
from command_line import cli, data
from harness import needs
from hosts import Fleet

import kernelcache

pytestmark = needs("prometheus_client", "redis")
JOB = 'night "7" \\ {é}'


def metrics(*args):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(cli("stats", "--prometheus", *args))
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s for s in samples if s.name == f"kernelcache_{name}"]
        assert found
        return sum(s.value for s in found if labels.items() <= s.labels.items())

    return total


def test_hits_by_tier_jobs_and_a_remote_that_is_down(project, monkeypatch, tmp_path):
    assert metrics()("hits_total") == 0
    fleet = Fleet(project, servers.shared("mount").variables())
    fleet.run("other", 1)
    fleet.run("layer", 2, remote=None)
    fleet.run("a", 1, 2, 3, job=JOB, read_only=fleet.folder("layer"))
    fleet.run("a", 3, 4, 5, remote=f"redis://127.0.0.1:{servers.free_port()}")
    monkeypatch.setenv("KERNELCACHE_DIR", str(fleet.folder("a")))
    total, figures = metrics(), data("stats")
    assert [total("hits_total", tier=t, path="shortcut") for t in ("disk", "layer", "remote")] == [
        1
    ] * 3
    assert (total("compiles_total"), total("remote_failures_total")) == (3, 2)
    assert total("size_bytes") == figures["bytes"]
    assert abs(total("spent_seconds_total") - figures["wall_ms"] / 1e3) < 1e-3
    assert figures["remote_failures"] == 2 and "Remote failures" in cli("stats")

    assert metrics("--job", JOB)("compiles_total", kernelcache_job=JOB) == 1
    assert [(e["key"], e["job"]) for e in data("why", "--job", JOB)] == [("n=3", JOB)]
    assert data("report", "-o", tmp_path / "page", "--job", JOB)["events"] == 3
    assert data("stats", "--job", "another")["hit_rate"] is None

    monkeypatch.setenv("KERNELCACHE_READ_ONLY", str(fleet.folder("layer")))
    (row,) = [row for row in data("ls") if row["tier"] == str(fleet.folder("layer"))]
    assert data("show", row["entry"])["key"] == "n=2" and "host-layer" in cli("ls")


def test_counters_do_not_fall_when_events_expire(own_cache):
    (own_cache / "events-v1").mkdir(parents=True)
    paths = []
    for days, trace_ms in ((3, 0.0), (2, 5.0)):
        when = time.time() - days * 86400
        hit = kernelcache.CompileEvent("k", "cutedsl", "disk_hit", False, 9.0, "", 1, 0, time=when)
        paths.append(own_cache / time.strftime("events-v1/%F-h-0.jsonl", time.gmtime(when)))
        paths[-1].write_text(json.dumps(hit.as_dict() | {"trace_ms": trace_ms}) + "\n")
    for path in (*paths, None):
        total = metrics()
        assert [total("hits_total", path=how) for how in ("shortcut", "traced")] == [1, 1]
        if path:
            path.unlink()
    cli("clear")
    assert metrics()("hits_total") == 0
