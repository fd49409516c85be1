"""`run --bundle` and `run --summary-json`."""

import json
import sys

import pytest
import servers
from harness import needs, wait_until
from hosts import CUTE_PROGRAM, Fleet, outcomes

import kernelcache
from kernelcache._model.entry import Entry
from kernelcache._store.bundle import Bundle


def held(path):
    bundle = Bundle(str(path))
    return [Entry(bundle.get(address), address).header for address in bundle]


def numbers(path):
    return sorted(int(h.inputs["argument n"]) for h in held(path) if h.kind == "result")


def test_the_bundle_has_what_was_used_from_each_tier_and_no_more(project):
    fleet = Fleet(project, servers.shared("mount").variables())
    fleet.run("other", *range(10, 16))  # three hits make the helper fetch the rest
    fleet.run("layer", 1, 2, remote=None)
    fleet.run("ours", 3, 4, remote=None)
    fleet.cli("layer", "bundle", "job.bundle")
    project.write(
        "job.py",
        """
        import os, shutil, kernels
        kernels.main([1, 3, 10, 11, 12, 13])
        if os.fork() == 0:
            kernels.main([5])
            os.kill(os.getpid(), 9)
        os.wait()
        shutil.rmtree(os.environ["KERNELCACHE_DIR"], ignore_errors=True)
        """,
    )
    flags = ("--bundle", "job.bundle", "--summary-json", "summary.json")
    command = ("run", *flags, "--", sys.executable, "job.py")
    run = fleet.cli("ours", *command, check=False, read_only="job.bundle", job="nightly")
    assert (run.status, numbers(project.root / "job.bundle")) == (0, [1, 3, 5, 10, 11, 12, 13])
    summary = json.loads((project.root / "summary.json").read_text())
    names = ("exit_status", "compiled", "disk_hits", "layer_hits", "remote_hits", "job")
    assert [summary[name] for name in names] == [0, 1, 2, 1, 4, "nightly"]
    assert [event["key"] for event in summary["compiles"]] == ["n=5"]
    new = fleet.run("new", 1, 5, 13, remote=None, read_only="job.bundle")
    assert (new.compiles, outcomes(new)) == (0, {"disk_hit": 3})


@pytest.fixture
def tasks(project):
    """Starts `run --bundle` on kernels of these numbers. The file `gate` lets it end."""
    fleet = Fleet(project)
    project.write(
        "task.py",
        """
        import os, sys, time, kernels
        status, gate, *numbers = sys.argv[1:]
        kernels.main(numbers)
        while gate and not os.path.exists(gate):
            time.sleep(0.01)
        sys.exit(int(status))
        """,
    )

    def start(*numbers, status=0, gate="", **settings):
        command = ("run", "--bundle", "job.bundle", sys.executable, "task.py", status, gate)
        started = fleet.start("a", "kernelcache", *command, *numbers, script="-m", **settings)
        wait_until(lambda: started.so_far().results)
        return started

    start(1, 2, 3).finish()
    return start


def test_a_job_that_fails_drops_nothing_and_one_that_succeeds_does(project, tasks):
    failed = tasks(2, 4, status=7, read_only="job.bundle").finish(check=False)
    assert (failed.status, numbers(project.root / "job.bundle")) == (7, [1, 2, 3, 4])
    tasks(2, 5).finish()
    assert numbers(project.root / "job.bundle") == [2, 5]
    assert not list(project.root.glob(".*"))


@pytest.mark.parametrize("ending", ["succeeds", "fails", "is killed"])
def test_tasks_that_overlap_add_to_one_bundle(project, tasks, ending):
    bundle = project.root / "job.bundle"
    longest = tasks(1, gate="last", status=int(ending == "fails"))
    together = [tasks(*kernels, gate="go") for kernels in ([4], [5], [4, 5])]
    project.write("go", "")
    for task in together:
        task.finish()
    tasks(6).finish()  # it overlaps only the longest
    assert numbers(bundle) == [1, 2, 3, 4, 5, 6]
    longest.stop() if ending == "is killed" else project.write("last", "")
    longest.finish(check=False)
    assert numbers(bundle) == ([1, 4, 5, 6] if ending == "succeeds" else [1, 2, 3, 4, 5, 6])
    tasks(6).finish()
    assert (numbers(bundle), list(project.root.glob(".*"))) == ([6], [])


def test_tasks_that_share_a_name_add_to_one_bundle_and_a_late_failure_drops_nothing(project, tasks):
    bundle = project.root / "job.bundle"
    for number in (1, 4):
        tasks(number, job="17").finish()
    assert numbers(bundle) == [1, 4]
    tasks(status=1, job="17").finish(check=False)
    assert numbers(bundle) == [1, 2, 3, 4]
    tasks(5, job="17").finish()
    assert numbers(bundle) == [1, 2, 3, 4, 5]
    tasks(2, job="18").finish()
    assert numbers(bundle) == [2]


def test_where_tasks_cannot_meet_a_job_only_adds(project, tasks):
    project.write(".job.bundle.tasks", "a file")
    assert "unused entries stay in it" in tasks(4).finish().warnings[0]
    assert numbers(project.root / "job.bundle") == [1, 2, 3, 4]


def test_only_the_variant_that_was_used_is_packed_and_it_hits(project):
    project.write(
        "main.py",
        """
        import kernelcache, probe

        @kernelcache.jit_cache
        def kernel():
            probe.compiled()
            with open("tile" + ".h", "rb") as file:
                return file.read()

        probe.report(kernel())
        """,
    )
    for text in ("first", "latest"):
        project.write("tile.h", text)
        project.run()
    project.write("tile.h", "first")
    assert (
        project.cli("run", "--bundle", "job.bundle", "--", sys.executable, "main.py").compiles == 0
    )
    assert sorted(h.kind for h in held(project.root / "job.bundle")) == [
        *("manifest", "result", "sources")
    ]
    env = {"KERNELCACHE_DIR": project.base / "new", "KERNELCACHE_READ_ONLY": "job.bundle"}
    run = project.run(env=env)
    assert (run.result, run.compiles) == ("first", 0)


@needs("cutlass")
@pytest.mark.slow
def test_a_shortcut_hit_packs_the_entry_behind_it(project):
    project.write("main.py", CUTE_PROGRAM)
    project.run()
    project.cli("run", "--bundle", "job.bundle", "--", sys.executable, "main.py")
    env = {"KERNELCACHE_DIR": project.base / "new", "KERNELCACHE_READ_ONLY": "job.bundle"}
    assert project.run(env=env).result == [[3.0], "disk_hit", False]


@pytest.mark.parametrize("flag", ["--bundle", "--summary-json"])
def test_a_wrong_file_is_refused_before_the_job_starts(project, flag):
    script = project.write("train.py", "print('precious')")
    for path in ("train.py", "missing/file"):
        run = project.cli("run", flag, path, "--", "touch", "ran", check=False)
        assert run.status == 1 and path in run.stderr
    assert "precious" in script.read_text() and not (project.root / "ran").exists()


def test_a_bundle_that_would_be_incomplete_does_not_replace_a_good_one(project):
    fleet = Fleet(project)
    fleet.cli("a", "run", "--bundle", "job.bundle", "--", sys.executable, "main.py", 1)
    (temporary := project.base / "tmp").mkdir()
    for command in (["false"], ["sh", "-c", 'rm -r "$TMPDIR"/kernelcache-run-*']):
        run = fleet.cli(
            "a", "run", "--bundle", "job.bundle", *command, check=False, TMPDIR=temporary
        )
        assert run.status == 1 and "not writing job.bundle" in run.stderr
    assert numbers(project.root / "job.bundle") == [1]


def test_used_within_refuses_what_it_cannot_honour(project):
    fleet = Fleet(project)
    fleet.run("layer", 1)
    fleet.run("a", 1, 2, read_only=fleet.folder("layer"))
    for host, age, status in (("layer", "30s", 2), ("a", "1d", 1)):
        run = fleet.cli(host, "bundle", "b", "--used-within", age, check=False)
        assert run.status == status and "run --bundle" in run.stderr


def test_a_command_that_uses_no_kernel_leaves_a_bundle_alone_and_a_slip_is_named(project):
    kernelcache.jit_cache(lambda: b"kernel")()
    project.cli("bundle", "job.bundle")
    earlier = (project.root / "job.bundle").read_bytes()
    env = {"KERNELCACHE_READONLY": "x"}
    run = project.cli("run", "--bundle", "job.bundle", "--", "true", env=env)
    assert (project.root / "job.bundle").read_bytes() == earlier
    assert "Did you mean KERNELCACHE_READ_ONLY?" in run.stderr
