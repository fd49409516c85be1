"""A command under `kernelcache run` behaves as under `env`."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import TESTS, wait_until

import kernelcache

SOURCE = Path(kernelcache.__file__).parent
both_ways = pytest.mark.parametrize("flags", [[], ["--summary"]])
# Real-time signals queue, so by the time of the last one every earlier one has been printed.
LISTENER = """
    import os, signal, sys
    numbers = {signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU, signal.SIGRTMAX}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(numbers)) != signal.SIGRTMAX:
        print(number.name, flush=True)
"""


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@pytest.fixture
def listening(project):
    """`run --summary` in a process group of its own, and the pid of its job."""
    project.write("main.py", LISTENER)
    run = ["-m", "kernelcache", "run", "--summary", sys.executable, "main.py"]
    started = project.start(*run, preexec_fn=os.setpgrp)
    wait_until(lambda: started.so_far().stdout and len(children(started.process.pid)) == 2)
    return started, int(started.so_far().stdout)


def test_the_job_sees_each_signal_once_however_it_is_sent(listening):
    started, _ = listening
    wrapper = started.process.pid

    def one_by_one(pid, number):
        for each in (pid, *children(pid)):
            os.kill(each, number)

    ways = [(os.killpg, "SIGTERM"), (one_by_one, "SIGHUP"), (os.kill, "SIGXCPU")]
    for count, (send, name) in enumerate([*ways, (os.kill, "SIGTERM")], 2):
        send(wrapper, getattr(signal, name))
        wait_until(lambda count=count: len(started.so_far().stdout.split()) >= count)
    os.kill(wrapper, signal.SIGRTMAX)
    run = started.finish()
    assert run.stdout.split()[1:] == ["SIGTERM", "SIGHUP", "SIGXCPU", "SIGTERM"]
    assert "0 compiles" in run.stderr


def test_nothing_outlives_a_wrapper_that_is_killed(listening):
    started, job = listening
    below = children(started.process.pid)
    started.process.kill()
    assert job in below
    wait_until(lambda: {*map(state, below)} == {"Z"}, timeout=20)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_job_stops_and_goes_on_with_its_wrapper(listening, send):
    started, job = listening
    both = started.process.pid, job
    send(both[0], signal.SIGTSTP)
    wait_until(lambda: {*map(state, both)} == {"T"}, timeout=20)
    send(both[0], signal.SIGCONT)
    os.kill(both[0], signal.SIGRTMAX)
    started.finish(timeout=20)


def test_a_pipe_that_the_job_closes_is_closed(project):
    command = [sys.executable, "-m", "kernelcache", "run", "--summary"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": project.env}
    with subprocess.Popen([*command, "sh", "-c", "echo a; exec >&-; cat >&2"], **pipes) as process:
        assert process.stdout.read() == b"a\n"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of an environment that has the command and the .pth file, as from a wheel."""
    base = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", base], check=True)
    (site,) = base.glob("lib/*/site-packages")
    (site / "_paths.pth").write_text(f"{SOURCE.parent}\n{sysconfig.get_path('purelib')}\n")
    settings = (TESTS.parent / "pyproject.toml").read_text()
    pth = re.search(r'"(.*)" = "kernelcache.pth"', settings)[1]
    (site / "kernelcache.pth").write_text((TESTS.parent / pth).read_text())
    module = re.search(r'^kernelcache = "(.*):main"', settings, re.MULTILINE)[1]
    (base / "bin/kernelcache").write_text(f"#!{base}/bin/python\nfrom {module} import main\nmain()")
    (base / "bin/kernelcache").chmod(0o755)
    return base / "bin"


@pytest.fixture
def compare(project, installed, flags):
    """Runs a line of shell with `env` and then with us in the place of {}. Returns our output."""
    project.env |= {"PATH": f"{installed}:{project.env['PATH']}", "PYTHONPATH": None}

    def compare(line):
        ours = " ".join(["kernelcache run", *flags, "--"])
        plain, run = (
            project.spawn("bash", "-c", line.replace("{}", word)).finish(check=False)
            for word in ("env", ours)
        )
        assert (run.status, run.stdout) == (plain.status, plain.stdout), run.stderr
        return run

    return compare


MAIN = """
    import sys, mine
    print(mine.NAME)
    print("cached:", "kernelcache._engine.activation" in sys.modules, file=sys.stderr)
"""
LAUNCHERS = {
    "default.sh": "export PYTHONPATH=${PYTHONPATH:-src}; exec python app/main.py",
    "bin/outer.sh": 'sh "$(dirname "$0")/inner.sh"',
    "bin/inner.sh": '[ -z "$PYTHONPATH" ] && export PYTHONPATH=src; python app/main.py',
    "launch.py": "import os; os.environ.setdefault('PYTHONPATH', 'src')\n"
    "os.system('python app/main.py')",
    "replaces.sh": "PYTHONPATH=src python app/main.py",
}


@both_ways
def test_a_launcher_finds_pythonpath_unset_and_its_job_is_cached(project, compare):
    project.write("app/main.py", MAIN)
    project.write("src/mine.py", "NAME = 'mine'")
    for name, text in LAUNCHERS.items():
        project.write(name, text).chmod(0o755)  # none has a #!
    for command in ("./default.sh", "sh bin/outer.sh", "python launch.py", "./replaces.sh"):
        run = compare(f"{{}} {command}")
        assert run.stdout == "mine\n" and "cached: True" in run.stderr


@both_ways
def test_the_jobs_pythonpath_is_not_ours(project, compare):
    for name in ("click", "tempfile"):
        project.write(f"lib/{name}.py", f"print('their {name}')")
    custom = "import os; print('custom'); os.environ['RUNS'] = os.environ.get('RUNS', '') + '1'"
    project.write("lib/sitecustomize.py", custom)
    code = "import click, os, tempfile; print(os.environ['RUNS'])"
    run = compare(f'PYTHONPATH=lib {{}} python -c "{code}"')
    assert run.stdout == "custom\ntheir click\ntheir tempfile\n1\n"


@both_ways
def test_ignored_signals_and_odd_commands(project, compare):
    assert compare("trap '' PIPE HUP CHLD; {} grep SigIgn /proc/self/status; true").stdout
    project.write("bin/bare", 'echo "$0" "$@"').chmod(0o755)
    assert compare("PATH=bin:$PATH {} bare a 'b c'").stdout == "bin/bare a b c\n"
    assert [compare(f"{{}} {command}").status for command in ("''", "./bin")] == [127, 126]
