"""The children of multiprocessing keep `enable` and the settings, however they start."""

import subprocess
import sys

import pytest

MAIN = """
    import multiprocessing, os, sys
    import kernelcache, probe
    from kernelcache._host import adapters
    from kernelcache._host.settings import config

    kernelcache.configure(dir="on-import")

    @kernelcache.jit_cache
    def build(n):
        return b"%d" % n

    def child(n, depth):
        try:
            result = build(n)
        except kernelcache.CompileForbidden:
            result = "forbidden"
        probe.report([adapters.enabled, os.path.basename(config.settings().dir), result])
        if depth:
            start(n + 1, depth - 1)

    def start(*args):
        process = multiprocessing.get_context(sys.argv[1]).Process(target=child, args=args)
        process.start()
        process.join()
        assert process.exitcode == 0

    if __name__ == "__main__":
        kernelcache.enable()
        kernelcache.configure(dir="first", max_size=0)
        start(1, 1)
        kernelcache.disable()  # a fork server is running by now
        with kernelcache.override(dir="second", on_compile="error"):
            start(3, 0)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_and_theirs_follow_the_parent(project, method):
    project.write("main.py", MAIN)
    run = project.run("main.py", method)
    assert run.results == [
        [True, "first", "1"],
        [True, "first", "2"],
        [False, "second", "forbidden"],
    ]
    assert run.stderr == "" and not project.cache.exists()


def test_a_child_that_cannot_import_us_starts_all_the_same(project):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", project.base / "bare"], check=True
    )
    code = f"""if True:
        import multiprocessing, os, sys, kernelcache
        kernelcache.enable()
        import multiprocessing.popen_spawn_posix, multiprocessing.resource_tracker
        multiprocessing.set_executable({str(project.base / "bare/bin/python")!r})
        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(entry + "/kernelcache")]
        del os.environ["PYTHONPATH"]
        multiprocessing.get_context("spawn").Process(target=print, args=["started"]).start()
    """
    assert project.run("-c", code).stdout == "started\n"
