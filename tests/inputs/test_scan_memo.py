"""The memo of a scan saves time, and changes no result."""

import pytest
from harness import TESTS, needs

MAIN = """
import sys, kernelcache, probe, kernel

@kernelcache.jit_cache
def build(n):
    probe.compiled()
    return str(kernel.value()).encode()

exec(sys.argv[1])
result = build(1)
scanned = "kernelcache._inputs.python.scan" in sys.modules
exec(sys.argv[2])
probe.report([int(result), scanned, int(build(2))])
"""


@pytest.fixture
def run(project):
    project.memos = None  # or other tests would push its memo out
    project.write("kernel.py", "N, TABLE = 2, {'k': [0]}\ndef value(): return N + TABLE['k'][0]")
    project.write("main.py", MAIN)
    project.run("main.py", "", "")
    return lambda before="", after="", **more: project.run("main.py", before, after, **more)


def test_a_warm_process_scans_nothing_and_still_sees_each_change(project, run):
    assert (run().result, run().compiles) == ([2, False, 2], 0)
    assert run(after="kernel.TABLE['k'][0] = 1").result == [2, False, 3]
    assert run("kernel.N = 4").result == [4, True, 4]
    assert run().result == [2, False, 2]  # the memo holds both
    patch = (
        "f = kernel.value; f.__code__ = f.__code__.replace(co_names=('M', 'TABLE')); kernel.M = 5"
    )
    assert run(patch).result == [5, True, 5]
    project.edit("kernel.py", "N +", "N *")
    assert run().result == [0, True, 0]


def test_code_with_constant_slices_and_sets_has_a_memo(project, run):
    project.write("kernel.py", "def value(s='123'): return int(s[1:2]) * (s in {'123', 'b'})")
    assert run().warnings == []
    assert run().result == [2, False, 2]
    project.edit("kernel.py", "[1:2]", "[2:3]")
    assert run().result == [3, True, 3]


def test_code_that_reaches_the_tokenizer_has_a_memo(project, run):
    source = "import inspect\ndef value(): return 2 if inspect else inspect.getsource(value)"
    project.write("kernel.py", source)
    assert run(env={"PYTHONHASHSEED": 1}).warnings == []
    assert run(env={"PYTHONHASHSEED": 2}).result == [2, False, 2]


def test_a_hit_through_a_memo_loads_few_modules_of_the_scan(run):
    show = "print(*sorted(m for m in sys.modules if m.startswith('kernelcache._inputs.python')))"
    loaded = run(after=show).stdout.splitlines()[0].replace("kernelcache._inputs.", "").split()
    few = ("guards", "in_effect", "in_libraries", "internals", "kept", "memo")
    assert loaded == ["python", *(f"python.{name}" for name in few)]


def test_a_memo_does_not_use_up_what_has_taken_the_place_of_a_list(run):
    before = "import collections; kernel.TABLE['k'] = left = collections.UserList([1])"
    assert run(before).result == [3, True, 3]
    before = "kernel.TABLE['k'] = left = iter([7]); kernel.value.__globals__['TABLE'] = {'k': left}"
    failed = run(before + "; import atexit; atexit.register(lambda: print(*left))", check=False)
    assert "not subscriptable" in failed.stderr
    assert failed.stdout.split()[-1] == "7"


@pytest.mark.parametrize("damage", [lambda d: d[: len(d) // 2], lambda d: d[:99] + b"?" + d[100:]])
def test_a_damaged_memo_costs_only_a_scan(project, run, damage):
    for memo in project.cache.glob("hashes-v1/*"):
        memo.write_bytes(damage(memo.read_bytes()))
    first = run()
    assert (first.result, first.compiles, first.warnings) == ([2, True, 2], 0, [])
    assert run().result == [2, False, 2]


def test_a_layer_hits_where_no_memo_can_be_written(project, run):
    (project.base / "file").touch()
    env = {"KERNELCACHE_READ_ONLY": project.cache, "KERNELCACHE_DIR": project.base / "file/cache"}
    done = run(env=env)
    assert (done.result, done.compiles) == ([2, True, 2], 0)


@needs("cutlass", "numpy")
@pytest.mark.parametrize("step", [24, pytest.param(1, marks=pytest.mark.slow)])
def test_routes_give_what_a_scan_gives(project, step):
    found = project.run(TESTS / "programs/memo_routes.py", step).result
    assert found["stale"] == []
    assert len(found["no memo"]) < found["routes"] / 5, found["no memo"]
