"""`kernelcache run`, `env` and `enable()` leave the program as it is."""

import signal
import sys

import pytest
from harness import wait_until

IS_ON = "import sys; sys.modules['kernelcache']._host.adapters.enabled"
both_ways = pytest.mark.parametrize("flags", [[], ["--summary"]])


def run(project, flags, *command, **options):
    return project.spawn(sys.executable, "-m", "kernelcache", "run", *flags, *command, **options)


@both_ways
def test_arguments_streams_and_status_pass_through(flags, project):
    with open(project.write("input", "in\n")) as stdin:
        script = 'cat; printf "[%s]" "$@"; echo err >&2; exit 7'
        ended = run(
            project, flags, "sh", "-c", script, "sh", "--summary", "a b", "", "$x", stdin=stdin
        )
        ended = ended.finish(check=False)
    assert (ended.status, ended.stdout) == (7, "in\n[--summary][a b][][$x]")
    said, *ours = ended.stderr.splitlines()
    assert said == "err"
    assert ours[1:] == ["kernelcache: 0 hits, 0 compiles (0.0 s), 0.0 s saved"] * bool(flags)


@both_ways
def test_signals_reach_the_command_and_its_death_is_ours(flags, project):
    code = """if True:
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("got", flush=True))
        print("ready", flush=True)
        time.sleep(300)
    """
    started = run(project, flags, "--", sys.executable, "-c", code)
    wait_until(lambda: "ready" in started.so_far().stdout)
    started.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: "got" in started.so_far().stdout)
    started.process.terminate()
    assert started.finish(check=False).status == -signal.SIGTERM


@both_ways
def test_the_environment_and_signal_masks_are_as_without_us(flags, project):
    command = [
        "sh",
        "-c",
        "env | grep -v '^PYTHONPATH=\\|^KERNELCACHE_ENABLE=\\|^_KERNELCACHE\\|^DG_JIT' | sort;"
        " grep '^Sig[BI]' /proc/self/status",
    ]
    env = dict.fromkeys(["LANG", "LC_ALL", "LC_CTYPE"])
    assert (
        run(project, flags, *command, env=env).finish().stdout
        == project.spawn(*command, env=env).finish().stdout
    )


@both_ways
def test_a_missing_command_is_named(flags, project):
    ended = run(project, flags, "no-such-command").finish(check=False)
    assert ended.status == 127
    assert "no-such-command" in ended.stderr


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["train.py"], "kernelcache run -- python train.py"),
        (["python train.py"], "without quotes"),
        (["A=1", "true"], "before `kernelcache run`"),
        (["--record", "--", "true"], "--record needs a file"),
        (["--record", "train.py", "true"], "is not a recording"),
        (["--compile-only", "true"], "as in --target sm_90a"),
        (["--compile-only", "--target", "9.0", "true"], "Use --target sm_90a"),
    ],
)
def test_a_slip_is_told_with_its_remedy(words, remedy, project):
    project.write("train.py", "print(1)\n")
    env = {"CUTE_DSL_ARCH": None, "CUDA_VISIBLE_DEVICES": ""}
    assert remedy in run(project, [], *words, env=env).finish(check=False).stderr


def test_every_python_below_is_reached_and_summed_up(project):
    main = f"""
        import multiprocessing, subprocess, sys, kernelcache
        @kernelcache.jit_cache
        def build(): return b""
        def child():
            {IS_ON} or sys.exit(1)
            build()
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                process = multiprocessing.get_context(method).Process(target=child)
                process.start(); process.join()
                assert process.exitcode == 0
            script = '"$0" -c "import main; main.child()"'
            subprocess.run(["sh", "-c", script, sys.executable], check=True)
    """
    project.write("main.py", main)
    (summary,) = run(project, ["--summary"], sys.executable, "main.py").finish().warnings
    assert summary.startswith("kernelcache: 3 hits, 1 compile (")


def test_an_existing_sitecustomize_still_runs_and_little_is_imported(project):
    project.write("site/sitecustomize.py", "MARK = 'theirs'")
    code = (
        f"{IS_ON} or 1 / 0; import sitecustomize; print(sitecustomize.MARK, *sorted(sys.modules))"
    )
    env = {"PYTHONPATH": f"{project.root}/site:{project.env['PYTHONPATH']}"}
    mark, *modules = project.run_cached("-c", code, env=env).stdout.split()
    plain = project.run("-c", "import sys; print(*sys.modules)", env=env).stdout.split()
    assert mark == "theirs"
    assert {name.partition(".")[0] for name in {*modules} - {*plain}} <= {
        "kernelcache",
        "__future__",
    }
