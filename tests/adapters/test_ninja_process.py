"""A ninja that the job starts by itself, through `subprocess`."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import needs, wait_until
from native_harness import TRUST, Tools, edit_unseen, runtime_image

pytestmark = needs("ninja")

# As SGLang does, it builds in a new folder, reads the depfiles, and deletes the folder at once.
MAIN = """
import ctypes, os, shutil, subprocess, sys, tempfile
import kernelcache, probe
kernelcache.enable()
here, folder = os.getcwd(), tempfile.mkdtemp()
open(f"{folder}/build.ninja", "w").write(open("rules").read().replace("HERE", here))
exec(os.environ.get("START", "subprocess.run(['ninja', '-j', '2'], cwd=folder, check=True)"))
probe.report([ctypes.CDLL(f"{folder}/n.so").n(), f"{here}/include/n.h" in open(f"{folder}/n.o.d").read()])
shutil.rmtree(folder)
"""  # noqa: E501
RULES = """\
rule compile
  depfile = $out.d
  command = c++ -MD -MF "$out.d" -fPIC -IHERE/include -c "$in" -o "$out"
rule link
  command = c++ $in -shared -o "$out"
build n.o: compile HERE/n.cc
build n.so: link n.o
build all: phony n.so
default all
"""


@pytest.fixture
def tools(project):
    project.write("main.py", MAIN)
    project.write("rules", RULES)
    project.write("n.cc", '#include <n.h>\nextern "C" int n() { return N; }')
    project.write("include/n.h", "#define N 2")
    project.env["TMPDIR"] = project.base
    return Tools(project)


def test_it_hits_in_another_checkout_with_its_depfiles_and_follows_an_edit(project, tools):
    assert (project.run().result, tools.compiles()) == ([2, True], 1)
    project.root = Path(shutil.move(project.root, project.base / "moved"))
    assert (project.run().result, tools.take()) == ([2, True], [])
    assert project.run(env=runtime_image(project) | TRUST).result == [2, True]
    edit_unseen(project, "include/n.h", "2", "3")
    assert (project.run().result, project.reason()) == ([3, True], "n.h changed")


STARTS = [
    "subprocess.check_call(['ninja', '-v', '-C', folder, '-fbuild.ninja', 'n.so'])",
    "subprocess.check_output(f'ninja -C {folder}', shell=True)",
    "p = subprocess.Popen('ninja', cwd=folder, stdout=-1); p.stdout.read(); assert not p.wait()",
    "subprocess.run(['ninja'], cwd=folder, env=dict(os.environ), capture_output=True, timeout=300)",
]


def test_each_way_to_start_it_stores_and_hits(project, tools):
    for number, start in enumerate(STARTS):
        project.write("include/n.h", f"#define N {number}")
        runs = [project.run(env={"START": start}) for _ in range(2)]
        assert ([run.result[0] for run in runs], tools.compiles()) == ([number] * 2, 1), start


def test_a_variable_that_only_ninja_gets_counts(project, tools):
    project.write("rules", RULES.replace("-IHERE/include", ""))
    project.write("other/n.h", "#define N 3")
    start = "subprocess.run('ninja', cwd=folder, env=os.environ | {{'CPATH': here + '/{}'}})"
    runs = [project.run(env={"START": start.format(name)}) for name in ("include", "other")]
    assert [run.result[0] for run in runs] == [2, 3]


def test_four_processes_build_once(project, tools):
    runs = [started.finish() for started in [project.start() for _ in range(4)]]
    assert ([run.result[0] for run in runs], tools.compiles()) == ([2] * 4, 1)


def test_the_job_keeps_ninjas_errors_and_its_time_limit(project, tools):
    project.write("include/n.h", "#define N oops")
    failed = project.run(check=False)
    assert "oops" in failed.stdout and "CalledProcessError" in failed.stderr
    tools.hold.touch()
    try:
        start = "subprocess.run('ninja', cwd=folder, timeout=1)"
        assert "TimeoutExpired" in project.run(env={"START": start}, check=False).stderr
    finally:
        tools.hold.unlink()
    forbidden = project.run(env={"KERNELCACHE_ON_COMPILE": "error"}, check=False)
    assert "CompileForbidden" in forbidden.stderr and project.entries() == []


REFUSED = {
    "a flag": (("-fPIC", "-fPIC -Btools"), "flag -Btools is not known"),
    "a program": (("c++ $in -shared", "time c++ $in -shared"), "whose own reads cannot be seen"),
    "another output": (("-fPIC", "-fPIC -fstack-usage"), "it also writes n.su"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_build_that_cannot_be_repeated_runs_and_says_why(case, project, tools):
    change, reason = REFUSED[case]
    (tools.folder / "time").symlink_to(shutil.which("env"))
    project.write("rules", RULES.replace(*change))
    run = project.run()
    assert (run.result[0], project.entries()) == (2, []) and reason in run.warnings[0]


def test_other_uses_of_ninja_are_left_alone(project, tools):
    project.write("rules", f"pool few\n  depth = 1\n{RULES}")
    start = "subprocess.run(['ninja', '--version']); subprocess.run('ninja', cwd=folder)"
    run = project.run(env={"START": start})
    assert (run.result[0], run.warnings, project.events()) == (2, [], [])


def test_a_job_that_is_killed_in_its_build_holds_nobody_up(project, tools):
    tools.hold.touch()
    try:
        killed = project.start()
        wait_until(lambda: any(" -c " in line for line in tools.starts()))
        killed.stop()
        assert project.run(env={"HOLD": ""}).result[0] == 2
    finally:
        tools.hold.unlink()


KERNEL = """
#include <sgl_kernel/utils.cuh>
#include "include/n.h"
__global__ void k() {}
int n() { return N; }
"""
SGLANG = """
import importlib.util, os, sys, types
from unittest import mock
import probe, torch

# Its own __init__ files import the whole server. The JIT needs none of that.
home = importlib.util.find_spec("sglang").submodule_search_locations[0]
for name in ("sglang", "sglang.kernels", "sglang.srt.utils"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(home, *name.split(".")[1:])]
sys.modules["meteorjson"] = mock.MagicMock()  # for its HTTP responses
from sglang.kernels.jit.utils import load_jit

torch.cuda.get_device_capability = lambda *_: (9, 0)  # nvcc needs no GPU
module = load_jit("n", cuda_files=[os.path.abspath("n.cuh")], cuda_wrappers=[("n", "n")])
probe.report(module.n())
"""


@pytest.mark.slow
@needs("sglang", "msgspec", "nvcc")
def test_sglangs_kernels_load_from_a_bundle_and_its_own_cache_still_follows_edits(project, tools):
    project.write("main.py", SGLANG)
    project.write("n.cuh", KERNEL)
    project.env["CUDA_HOME"] = os.path.realpath(project.env["CUDA_HOME"])
    bundle = project.base / "job.bundle"
    built = project.cli("run", "--bundle", bundle, "--", sys.executable, "main.py")
    assert (built.result, project.reason(), len(project.entries("result"))) == (
        2,
        "first compile",
        1,
    )
    tools.take()
    host = {"HOME": project.base / "new", "KERNELCACHE_READ_ONLY": bundle}
    shutil.rmtree(project.cache)
    assert (project.run_cached(env=host).result, tools.take()) == (2, ["c++ --version"])
    assert project.run_cached(env=host | runtime_image(project) | TRUST).result == 2
    project.edit("include/n.h", "2", "3")
    assert project.run_cached(env=host).result == 3
