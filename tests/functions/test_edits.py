"""A memory hit follows what the project has rebound since, and a debugger sees the code run."""

import json
import platform
import sys

import pytest
from cute_programs import HOST
from harness import needs

MODULE = """
import abc, array, contextvars, dataclasses, functools, os, probe, sys, threading, kernelcache
import early, helper
N, T, LOG, LATE, EVENT = 2, {'k': [0]}, {}, None, threading.Event()
A, V = array.array('i', [0]), contextvars.ContextVar('v', default=0)
ORDER = {'a': 0, 'b': 1}
BIG, S, EMPTY = array.array('i', [0] * 50000), {0}, set()
class Kind(abc.ABC): pass
class Stated:
    def __kernelcache_key__(self): return (self.k, [0.5])
stated = Stated()
stated.k = 0
def typed(x: 0): pass
class C:
    j = 0
    def method(self): return 0
@dataclasses.dataclass
class Config: k: int = 0
c, config = C(), Config()
def add(x=0): return x
def read(o): return o.k
closure = (lambda k: lambda: k)(0)
memo = functools.cache(lambda n: 0)
boxed = functools.cache(lambda: [0])
def f(): pass
C.shown = property(lambda self: 0)
__builtins__['TILE'] = 0

@kernelcache.jit_cache(sources=['listed'])
def build(n):
    global LATE
    import early, lazy
    probe.compiled()
    LOG[n], LATE = object(), LATE or [0]
    more = c.j + c.method() + read(config) + add() + closure() + memo(n) + LATE[0]
    more += A[0] + V.get() + int(os.getenv('KNOB', 0)) + int(os.getenv('other'.upper(), 0))
    more += BIG[-1] + max(S) + isinstance(1, Kind) + stated.k + typed.__annotations__['x']
    more += int(open('data').read()) + os.path.exists('flag') + (sys.getrecursionlimit() == 999)
    more += boxed()[0] + (f.__name__ == 'g') + (1.0 + 1e-30 * n > 1)
    more += getattr(f, 'block', 0) + early.N + c.shown + TILE
    more += dataclasses.fields(Config)[0].default + (C.__name__ == 'D') + len(EMPTY)
    more += len(os.listdir('folder')) + [*ORDER.values()][0] + len(C.__subclasses__())
    return str(abs(N + T['k'][0] + helper.N + lazy.N + more + EVENT.is_set()))
"""
MAIN = """
import json, os, probe, sys, tempfile

def write(name, text):
    with open(name, 'w') as file: file.write(text)

def results(edit):
    import kernel, helper
    found = [kernel.build(1), kernel.build(n=2), kernel.build(1), kernel.build(n=2)]
    found += [kernel.build(1), kernel.build(n=2)]
    before = kernel.build.cache_info().misses
    exec(edit)
    found += [kernel.build(1), kernel.build(n=2), kernel.build(1), kernel.build(n=2)]
    return ["".join(found), before <= 3, kernel.build.cache_info().misses - before]

import kernelcache._functions.function, kernelcache._inputs.python.plan  # once, for all forks
for edit in json.loads(sys.argv[1]):
    if not os.fork():
        os.chdir(tempfile.mkdtemp(dir="."))
        os.mkdir("folder"), write("data", "0"), write("listed", "0")
        probe.report(results(edit))
        os._exit(0)
    os.wait()
"""
UPWARD = 0x800 if platform.machine() == "x86_64" else 1 << 22
EDITS = [
    "kernel.N = 3",
    "helper.N = 1",
    "import lazy; lazy.N = 1",
    "kernel.T['k'][0] = 1",
    "kernel.C.j = 1",
    "kernel.c.j = 1",
    "kernel.C.method = lambda self: 1",
    "kernel.config.k = 1",
    "kernel.add = lambda: 1",
    "kernel.add.__code__ = (lambda x=0: 1).__code__",
    "kernel.add.__defaults__ = (1,)",
    "kernel.closure.__closure__[0].cell_contents = 1",
    "kernel.abs = lambda x: 3",
    "kernel.LATE = [1]",
    "kernel.A[0] = 1",
    "kernel.V.set(1)",
    "kernel.EVENT.set()",
    "os.environ['KNOB'] = '1'",
    "os.environ['OTHER'] = '1'",
    "kernel.BIG[-1] = 1",
    "kernel.S.remove(0); kernel.S.add(1)",
    "kernel.Kind.register(int)",
    "kernel.stated.k = 1",
    "kernel.typed.__annotations__ = {'x': 1}",
    "kernel.typed.__annotations__['x'] = 1",
    "kernel.ORDER['a'] = kernel.ORDER.pop('a')",
    "kernel.kept = type('Inner', (kernel.C,), {})",
    "kernel.boxed()[0] = 1",
    "kernel.f.__name__ = 'g'",
    "kernel.f.block = 1",
    "kernel.C.__name__ = 'D'",
    "kernel.EMPTY.add(0)",
    "kernel.Config.__dataclass_fields__['k'].default = 1",
    "kernel.C.shown.__init__(lambda self: 1)",
    "import builtins; builtins.TILE = 1",
    "sys.modules.pop('lazy', None); import lazy; lazy.N = 1",
    "import early; del sys.modules['early']; import early; early.N = 1",
    f"import ctypes; ctypes.CDLL('libm.so.6').fesetround({UPWARD})",
    "write('data', '1')",
    "write('flag', '')",
    "write('folder/new', '')",
    "sys.setrecursionlimit(999)",
    "kernel.OTHER = 1; kernel.build(1); kernel.OTHER = 2; kernel.build(1); kernel.N = 3",
]
HARMLESS = ["", "kernel.OTHER = 1", "kernel.memo(7)", "os.environ['UNRELATED'] = '1'"]


@pytest.mark.parametrize("padding, first", [(0, ""), (500, ""), (0, "import numpy")])
def test_rebinding_recompiles_and_the_calls_own_changes_do_not(padding, first, project):
    """With `padding`, it reaches too much for one expression. With NumPy, memory is read."""
    pytest.importorskip("numpy" if first else "os")
    project.write("kernel.py", MODULE.replace("{'k': [0]}", f"{{'k': [0] * {padding + 1}}}"))
    for name in ("helper", "early", "lazy"):
        project.write(f"{name}.py", "N = 0")
    project.write("main.py", first + MAIN)
    edits = EDITS[:: 5 if padding else 1]
    found = project.run("main.py", json.dumps(edits + HARMLESS)).results
    assert [one[:2] for one in found[: len(edits)]] == [["2222223333", True]] * len(edits)
    assert all(one[2] <= 3 for one in found)
    assert found[len(edits) :] == [["2" * 10, True, 0]] * len(HARMLESS)


@pytest.mark.parametrize("is_installed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_memory_hit_follows_settings_and_files(is_installed, project):
    pytest.importorskip("torch")
    module = """
        import kernelcache, numpy, probe, torch
        @kernelcache.jit_cache(sources=["listed"])
        def build(path):
            probe.compiled()
            found = torch.get_default_dtype(), torch.backends.cudnn.benchmark
            found += (torch.get_num_threads(),)
            return f"{found} {numpy.array([1 / 3])} {open(path).read()}"
    """
    main = """
        import sys; sys.path.append("site-packages")
        import numpy, pathlib, probe, torch, warnings
        from kernel import build
        def look():
            found = {build("data") for _ in range(4)}
            return found == {build.__wrapped__("data")}, build.cache_info().misses
        found = [look()]
        for edit in sys.argv[1:]:
            exec(edit)
            found.append(look())
        with warnings.catch_warnings(record=True) as shown:
            for _ in range(3):
                warnings.warn("shown once"), build("data")
        traced = torch.compile(lambda x: x + len(build("data")), backend="eager")(torch.zeros(()))
        probe.report([found, len(shown), traced.item() == len(build("data"))])
    """
    project.write("site-packages/kernel.py" if is_installed else "kernel.py", module)
    project.write("main.py", main), project.write("data", "a"), project.write("listed", "a")
    edits = [
        "torch.set_default_dtype(torch.float64)",
        "torch.backends.cudnn.benchmark = True",
        "torch.set_num_threads(torch.get_num_threads() + 1)",
        "numpy.set_printoptions(precision=2)",
        "pathlib.Path('data').write_text('b')",
        "pathlib.Path('listed').write_text('b')",
    ]
    expected = [[True, count + 1] for count in range(len(edits) + 1)]
    assert project.run("main.py", *edits).result == [expected, 1, True]


def test_a_memory_hit_follows_memos_weak_references_and_is(project):
    main = """
        import dataclasses, functools, kernelcache, probe, weakref
        @dataclasses.dataclass(frozen=True)
        class Tile: n: int
        class Box: n = 0
        N, DEFAULT, box = 1, Tile(1), Box()
        memo, boxed = functools.cache(lambda: N), functools.cache(lambda: [1])
        weak = weakref.ref(box)
        functions = {
            "N = 2; function(DEFAULT); memo.cache_clear()": lambda _: str(memo()),
            "boxed().append(2)": lambda _: str(boxed()),
            "box.n = 2": lambda _: str(weak().n),
            "tile = Tile(1)": lambda tile: str(tile is DEFAULT),
        }
        for edit, plain in functions.items():
            function, tile = kernelcache.jit_cache(plain), DEFAULT
            before = {function(tile) for _ in range(3)}
            exec(edit)
            after = {function(tile) for _ in range(3)}
            probe.report([before != after == {plain(tile)}, function.cache_info().misses <= 3])
    """
    project.write("main.py", main)
    for _ in ("cold", "warm"):
        assert project.run().results == [[True, True]] * 4


def test_the_programs_objects_end_when_they_would_without_us(project):
    main = """
        import gc, importlib, kernelcache, probe, weakref
        gc.disable()
        class Tensor: pass
        @kernelcache.jit_cache
        def refused(name): return importlib.import_module(name).__name__
        def step():
            tensor = Tensor()
            return refused("json") and weakref.ref(tensor)
        @kernelcache.jit_cache
        def importing():
            import dropping
            return str(dropping.R())
        probe.report([str(step()()), importing()])
    """
    dropping = "import weakref\nclass C: pass\no = C()\nR = weakref.ref(o)\ndel o"
    project.write("main.py", main), project.write("dropping.py", dropping)
    assert project.run("main.py").result == ["None", "None"]


def test_a_miss_leaves_no_python_in_the_audit_hook_and_finalizers_still_work(project):
    """Python code in the hook lets threads switch inside native code, which crashes JAX."""
    main = """
        import json, kernelcache, sys
        kernelcache.jit_cache(lambda: json.dumps(1))()
        called = []
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        sys.audit("an event")
        sys.setprofile(None)
        print("@result", len(called))
        class Last:
            def __del__(self): print("@result", json.dumps("ended"))
        last = Last()
    """
    project.write("main.py", main)
    assert project.run().results == [0, "ended"]


def test_a_result_that_came_from_disk_follows_edits_too(project):
    main = """
        import kernelcache, os, probe, sys
        N = 2
        @kernelcache.jit_cache
        def build():
            import lazy
            probe.compiled()
            return str(N + lazy.N + int(os.getenv('KNOB', 0)))
        found = [build() for _ in range(int(sys.argv[1]))]
        exec(sys.argv[2])
        probe.report([*found, build(), build()])
    """
    project.write("main.py", main), project.write("lazy.py", "N = 0")
    assert project.run("main.py", 1, "N = 3").result == ["2", "3", "3"]
    for calls in (1, 3):
        assert project.run("main.py", calls, "N = 3").result[-3:] == ["2", "3", "3"]
    assert project.run("main.py", 3, "import lazy; lazy.N = 2").result[-3:] == ["2", "4", "4"]
    for calls in (1, 3):
        run = project.run("main.py", calls, "os.environ['KNOB'] = '1'")
        assert run.result[-3:] == ["2", "3", "3"]
    same = project.run("main.py", 3, "import lazy; N = 1; N += 1")
    assert (same.result, same.compiles) == (["2"] * 5, 0)


def test_a_memory_hit_follows_a_program_on_the_path(project):
    main = """
        import os, shutil, kernelcache, probe

        os.environ["PATH"] = f"{os.getcwd()}/tools:{os.environ['PATH']}"

        @kernelcache.jit_cache
        def build():
            return str("tools" in shutil.which("gcc"))

        os.chmod("tools/gcc", 0o644)
        before = [build() for _ in range(3)]
        os.chmod("tools/gcc", 0o755)
        probe.report([*before, build()])
    """
    project.write("tools/gcc", "#!/bin/sh"), project.write("main.py", main)
    assert project.run().result == ["False"] * 3 + ["True"]


NOTEBOOK = """
import os, probe, sys, time
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
def cell(text): shell.run_cell(text).raise_error()
def edit(old, new):
    text = open("kernels.py").read()
    open("kernels.py", "w").write(text.replace(old, new))
    os.utime("kernels.py", (later := os.stat("kernels.py").st_mtime + len(edits) + 2, later))
    edits.append(new)
edits = []
show = "probe.report([own(1), own(1), imported(1), imported(1), kernels.imported(1)])"

cell("%load_ext autoreload\\n%autoreload " + sys.argv[1])
cell("import kernelcache, kernels, probe\\nfrom kernels import imported, scale")
cell("def helper(): return 1")
cell("@kernelcache.jit_cache\\ndef own(n):\\n  probe.compiled()\\n  return str(helper() * scale())")
cell(show)
cell("def helper(): return 1")
cell(show)
cell("def helper(): return 2")
cell(show)
edit("return 10", "return 20")
cell(show)
edit("n + scale()", "n - scale()")
cell(show)
"""


@needs("IPython")
@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_cells_and_autoreload_in_ipython(mode, project):
    kernels = """
        import kernelcache
        def scale(): return 10
        @kernelcache.jit_cache
        def imported(n): return str(n + scale())
    """
    project.write("kernels.py", kernels), project.write("main.py", NOTEBOOK)
    run = project.run("main.py", mode, env={"IPYTHONDIR": project.base / "ipython"})
    expected = [("10", "11"), ("10", "11"), ("20", "11"), ("40", "21"), ("40", "-19")]
    assert run.results == [[own] * 2 + [imported] * 3 for own, imported in expected]
    assert run.compiles <= 4


@needs("IPython")
def test_a_result_whose_inputs_cannot_be_checked_lasts_for_one_cell(project):
    main = """
        import pathlib, probe
        from IPython.core.interactiveshell import InteractiveShell

        run = InteractiveShell.instance().run_cell
        run("import kernelcache, probe, subprocess")
        run(
            "@kernelcache.jit_cache\\ndef build():\\n  probe.compiled()\\n"
            "  return subprocess.check_output(['sed', '1r table', 'start'], text=True).split()[1]"
        )
        for text in "12":
            pathlib.Path("table").write_text(text)
            probe.report(run("[build() for _ in range(3)]").result)
    """
    project.write("start", "x\n"), project.write("main.py", main)
    run = project.run(env={"IPYTHONDIR": project.base / "ipython"})
    assert (run.results, run.compiles) == ([["1"] * 3, ["2"] * 3], 2)


DECORATED = """
import functools
def decorator(function):
    return functools.wraps(function)(lambda: function())
@decorator
def helper(): return {}
"""


@needs("IPython")
def test_autoreload_of_a_decorated_helper(project):
    main = f"""
        import os, pathlib, probe
        from IPython.core.interactiveshell import InteractiveShell

        run = InteractiveShell.instance().run_cell
        os.utime("lib.py", (1e9, 1e9))
        run("%load_ext autoreload\\n%autoreload 2")
        run("import kernelcache\\nfrom lib import helper")
        run("@kernelcache.jit_cache\\ndef build(): return str(helper())")
        before = run("[build() for _ in range(3)]").result
        pathlib.Path("lib.py").write_text({DECORATED.format(2)!r})
        probe.report([before, run("build()").result])
    """
    project.write("lib.py", DECORATED.format(1)), project.write("main.py", main)
    run = project.run("-B", "main.py", env={"IPYTHONDIR": project.base / "ipython"})
    assert run.result == [["1"] * 3, "2"]


def test_a_result_that_a_debugger_changed_in_the_middle_of_the_call_is_not_used_again(project):
    main = """
        import io, pdb, sys, traceback, kernelcache, probe

        def break_in():  # as a signal's handler does
            typed = io.StringIO("!n = 99\\ncontinue\\n")
            stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            frame = next(one for one in stack if one.f_code.co_name == "build")
            pdb.Pdb(stdin=typed, stdout=io.StringIO(), nosigint=True).set_trace(frame)

        @kernelcache.jit_cache
        def build():
            n = 1
            probe.compiled()
            return str(n)

        pending = [break_in] * len(sys.argv[1:])
        probe.during_compile(lambda: pending and pending.pop()())
        first = build()
        probe.report([first, build() if sys.argv[1:] == ["again"] else "1"])
    """
    project.write("main.py", main)
    assert project.run("main.py", "once").result == ["99", "1"]
    assert project.run("main.py", "again").result == ["99", "1"]
    assert project.run("main.py").result == ["1", "1"]


COVERED = """
import kernelcache, probe
def helper(): return 2
@kernelcache.jit_cache
def build():
    probe.compiled()
    return str(helper())
probe.report(build())
"""


@needs("coverage")
def test_coverage_sees_a_cached_function_run_unless_compiles_are_forbidden(project):
    project.write("main.py", COVERED)
    assert [project.run().compiles for _ in range(2)] == [1, 0]
    for core in ("ctrace", "sysmon")[: 1 + (sys.version_info >= (3, 12))]:
        run = project.run("-m", "coverage", "run", "main.py", env={"COVERAGE_CORE": core})
        assert (run.result, run.compiles) == ("2", 1)
        assert "a debugger or a coverage tool is attached" in project.reason()
    forbidden = {"KERNELCACHE_ON_COMPILE": "error"}
    assert project.run("-m", "coverage", "run", "main.py", env=forbidden).compiles == 0
    assert project.run().compiles == 0


def test_a_debugger_and_the_program_do_not_share_results_in_memory(project):
    main = r"""
        import io, pdb, kernelcache, probe
        @kernelcache.jit_cache
        def build(n):
            tile = n * 2
            return str(tile)
        def debugged(n):
            line = build.__wrapped__.__code__.co_firstlineno + 3
            typed = io.StringIO(f"tbreak main.py:{line}\ncontinue\n!tile = 100\ncontinue\n")
            return pdb.Pdb(stdin=typed, stdout=io.StringIO(), readrc=False).runcall(build, n)
        probe.report([build(4), build(4), debugged(4), build(4), debugged(1), build(1), build(1)])
    """
    project.write("main.py", main)
    assert [project.run().result for _ in range(2)] == [["8", "8", "100", "8", "100", "2", "2"]] * 2


DEBUGGED = """
import bdb, sys
sys.modules.update(torch=None, jax=None)
import probe
from host import *

def helper():
    return 2.0

@cute.jit
def kernel(x: cute.Tensor):
    x[0] = helper()

class Debugger(bdb.Bdb):
    def user_line(self, frame):
        stops.append(frame.f_code.co_name)
        self.set_continue()

stops, debugger = [], Debugger()
if sys.argv[1:]:
    debugger.set_break(__file__, helper.__code__.co_firstlineno + 1)
    debugger.runcall(lambda: cute.compile(kernel, vector(), options=FFI))
else:
    cute.compile(kernel, vector(), options=FFI)
probe.report("helper" in stops)
"""


@needs("cutlass", "tvm_ffi")
def test_a_breakpoint_in_a_kernels_helper_stops_on_a_warm_cache(project):
    project.write("host.py", HOST), project.write("main.py", DEBUGGED)
    assert project.run_cached().compiles == 1
    debugged = project.run_cached("main.py", "debug")
    assert (debugged.result, debugged.compiles) == (True, 0)


@pytest.mark.parametrize("slots", [False, True])
def test_a_frozen_dataclass_that_is_changed_all_the_same(project, slots):
    main = f"""
        import dataclasses, kernelcache, probe

        @dataclasses.dataclass(frozen=True, slots={slots})
        class Tile:
            size: int = dataclasses.field(compare=False)

        @dataclasses.dataclass(frozen=True)
        class Plan:
            tiles: tuple

        @kernelcache.jit_cache
        def build(plan):
            return plan.tiles[0].size + getattr(plan, "more", 0)

        plan = Plan((Tile(1),))
        results = [build(plan) for _ in range(3)]
        object.__setattr__(plan.tiles[0], "size", 2)
        results += [build(plan) for _ in range(3)]
        object.__setattr__(plan, "more", 10)
        probe.report([*results, build(plan), build(Plan((Tile(1),)))])
    """
    project.write("main.py", main)
    assert project.run().result == [1, 1, 1, 2, 2, 2, 12, 1]


@pytest.mark.parametrize("names", ["{}", "vars(types.ModuleType('generated'))"])
def test_a_memory_hit_follows_code_that_has_no_file(project, names):
    main = f"""
        import kernelcache, probe, types
        names = {names}
        exec("TILE = 1\\ndef more(): return 0\\ndef build(): return str(TILE + more())", names)
        build = kernelcache.jit_cache(names["build"])
        results = [build(), build()]
        for edit in ("TILE = 2", "def more(): return 10"):
            exec(edit, names)
            results += [build(), build()]
        probe.report(results)
    """
    project.write("main.py", main)
    assert project.run().result == ["1", "1", "2", "2", "12", "12"]


def test_a_memory_hit_follows_a_module_that_appears(project):
    main = """
        import importlib, kernelcache, pathlib, probe

        @kernelcache.jit_cache
        def build():
            try:
                from tuned import TILE
            except ImportError:
                TILE = 1
            return str(TILE)

        results = [build(), build(), build()]
        pathlib.Path("tuned.py").write_text("TILE = 2")
        importlib.invalidate_caches()
        probe.report([*results, build()])
    """
    project.write("main.py", main)
    assert project.run().result == ["1", "1", "1", "2"]


def test_a_named_tuples_defaults_and_a_class_with_no_module(project):
    main = """
        import collections, kernelcache, probe
        Tile = collections.namedtuple("Tile", "stages", defaults=[2])
        exec("Config = type('Config', (), {'size': 10})", names := {})
        Config = names["Config"]
        build = kernelcache.jit_cache(lambda: str(Tile().stages))
        results = [build(), build(), kernelcache.jit_cache(lambda: str(Config.size))()]
        Tile.__new__.__defaults__ = (4,)
        probe.report([*results, build()])
    """
    project.write("main.py", main)
    assert project.run(env={"RANK": "0", "WORLD_SIZE": "2"}).result == ["2", "2", "10", "4"]


def _follows(project, cases, first=""):
    """Each case is a module's setup, its function's body, an edit, and a harmless change."""
    main = """
        import json, pathlib, sys, importlib, probe
        for number, (setup, body, edit, harmless) in enumerate(json.loads(sys.argv[1])):
            head = f"import importlib, sys, kernelcache\\nfrom unittest import mock\\n{sys.argv[2]}"
            function = f"@kernelcache.jit_cache\\ndef build(n):\\n    {body}"
            text = f"{head}\\n{setup}\\n{function}".replace("CFG", f"cfg{number}")
            pathlib.Path(f"case{number}.py").write_text(text)
            pathlib.Path(f"cfg{number}.py").write_text("TILE, STEP, SEEN = 64, 0, {}")
            importlib.invalidate_caches()
            names = vars(importlib.import_module(f"case{number}"))
            build, found = names["build"], []
            for change in ("", harmless, edit):
                exec(change.replace("CFG", f"cfg{number}"), names)
                results = {build(n) for n in (1, 2) * 3}
                found.append([*results, build.cache_info().misses])
            names["mock"].patch.stopall()
            probe.report([body, found])
    """
    project.write("main.py", main)
    found = project.run("main.py", json.dumps(cases), first).results
    assert len(found) == len(cases)
    for body, (cold, unchanged, edited) in found:
        assert (cold[0], unchanged, edited) == ("64", cold, ["128", cold[1] + 2]), body
        assert cold[1] <= 3, body


def test_a_memory_hit_follows_what_cost_the_call_its_shortcut(project):
    edit, step = "__import__('CFG').TILE = 128", "__import__('CFG').STEP += 1"
    by_name = [
        "return str(importlib.import_module('CFG').TILE)",
        "return str(__import__('CFG'.lower()).TILE)",
        "cfg = importlib.import_module('CFG'); cfg.SEEN[n] = [n]; return str(cfg.TILE)",
    ]
    cases = [("", body, edit, step) for body in by_name]
    cases += [
        ("", "return str(eval('__import__(\"CFG\").TILE'))", edit, ""),
        ("__import__('CFG')", "return str(sys.modules['CFG'].TILE)", edit, step),
        ("import CFG", "return str(getattr(sys.modules['CFG'], 'tile'.upper()))", edit, ""),
        ("", "return str(getattr(sys.modules.get('CFG'), 'TILE', 64))", edit, ""),
        ("TILE = 64", "return str(sys._getframe().f_globals['TILE'])", "TILE = 128", "STEP = 1"),
        (
            "held = [iter(()), (x for x in ()), {'t': 64}]",
            "return str(held[2]['t'])",
            "held[2]['t'] = 128",
            "",
        ),
        (
            "tile = mock.MagicMock(return_value=64)",
            "return str(tile())",
            "tile.return_value = 128",
            "",
        ),
    ]
    loop = "return ''.join(v for k, v in os.environ.items() if k == 'CFG'.upper())"
    pipe = "return subprocess.getoutput('head -1 CFG.py | cut -c20- | cut -d, -f1 | xargs')"
    cases += [
        ("D = {0: 64}; V = D.values()", "return str(*V)", "D[0] = 128", ""),
        *(
            (
                f"import collections as c; D = c.{made}; V = D.values()",
                "return str(*V)",
                "D[0] = 128",
                "",
            )
            for made in ("OrderedDict({0: 64})", "defaultdict(int, {0: 64})", "Counter({0: 64})")
        ),
        (
            "import os; os.environ['CFG'.upper()] = '64'",
            loop,
            "os.environ['CFG'.upper()] = '128'",
            "",
        ),
        (
            "import subprocess",
            pipe,
            "print(' ' * 20, 128, file=open('CFG.py', 'w'), flush=True)",
            "",
        ),
    ]
    _follows(project, cases)


def test_a_memory_hit_follows_a_mock_of_a_name_that_the_project_uses(project):
    made = "import io, os, pathlib; pathlib.Path('CFG.txt').write_text('64')"
    bodies = {
        "return open('CFG.txt').read()": "'builtins.open', lambda _: io.StringIO('128')",
        "return pathlib.Path('CFG.txt').read_text()": "'pathlib.Path.read_text', lambda _: '128'",
        "import textwrap; return textwrap.dedent('64')": "'textwrap.dedent', lambda _: '128'",
        "return os.getenv('TILE', '64')": "'os.environ', {**os.environ, 'TILE': '128'}",
    }
    _follows(
        project, [(made, body, f"mock.patch({it}).start()", "") for body, it in bodies.items()]
    )


def test_a_memory_hit_follows_what_lies_beside_the_calls_own_changes(project):
    counting = """
class Config:
    def __init__(self): self.calls, self.tile = 0, 64
    def get(self):
        self.calls += 1
        return self.tile
config = Config()"""
    lazy = """
_config = None
def config():
    global _config
    _config = _config or {'tile': 64}
    return _config"""
    table = "T['calls'] += 1; T[n] = object(); return str(T.get('tile', 64))"
    cases = [
        (counting, "return str(config.get())", "config.tile = 128", ""),
        ("T = {'calls': 0, 'tile': 64}", table, "T['tile'] = 128", ""),
        ("T = {'calls': 0}", table, "T['tile'] = 128", ""),
        ("L = [64, 0]", "L[1] += 1; return str(L[0])", "L[0] = 128", ""),
        ("S = {64}", "S.add(n); return str(max(S))", "S.add(128)", ""),
        (lazy, "return str(config()['tile'])", "config()['tile'] = 128", ""),
        (lazy, "config()[n] = n; return str(config()['tile'])", "config()['tile'] = 128", ""),
    ]
    _follows(project, cases)


@needs("torch")
def test_a_memory_hit_follows_tensors_and_the_names_of_packages(project):
    whole, made = "return str(int(W.sum()))", "W = torch.full((2,), 32.0)"
    patch = "mock.patch('torch.cuda.is_bf16_supported', lambda: 128).start()"
    cases = [
        (made, whole, "W.mul_(2)", "W + 1"),
        (made, whole, "W.data.mul_(2)", ""),
        (f"with torch.inference_mode(): {made}", whole, "W.numpy()[:] = 64", ""),
        ("W = torch.full((1 << 25,), 64.0)", "return str(int(W[-1]))", "W.data[-1] = 128", ""),
        (f"{made}; W.grad = W * 1", "return str(int(W.grad.sum()))", "W.grad.mul_(2)", ""),
        ("W = numpy.full(1 << 24, 64)", "return str(W[-1])", "W[-1] = 128", ""),
        ("W = numpy.array([64, None])", "return str(W[0])", "W[0] = 128", ""),
        ("W = torch.ones(64)", "return str(W.shape[0])", "W.resize_(128)", "W.add_(1)"),
        (
            "M = torch.nn.Linear(2, 64)",
            "return str([M][0].out_features)",
            "M.out_features = 128",
            "",
        ),
        (
            "torch.cuda.is_bf16_supported = lambda: 64",
            "return str(torch.cuda.is_bf16_supported())",
            patch,
            "",
        ),
        ("W = torch.ones(1); W.n = 64", "return str((lambda w: w.n)(W))", "W.n = 128", ""),
        ("W = torch.ones(1)", "return str(64 << W.requires_grad)", "W.requires_grad_()", ""),
        ("W = numpy.array([{0: 64}])", "return str(W[0][0])", "W[0][0] = 128", ""),
        ("", "return str(numpy.abs(64))", "mock.patch('numpy.abs', lambda x: 128).start()", ""),
        (
            "import math",
            "return str(math.floor(64.5))",
            "mock.patch('math.floor', return_value=128).start()",
            "",
        ),
    ]
    _follows(project, cases, "import numpy, torch")


def test_a_memory_hit_follows_a_class_into_a_librarys_registry(project):
    made = "import copy, copyreg, numbers\nclass S:\n  k = 64\nclass T:\n  k = 128"
    rules = "import functools\ntile = functools.singledispatch(lambda _: '64')\n"
    rules += "tile.register(numbers.Real, lambda _: '128')"
    cases = [
        (made, "return str(64 << isinstance(S(), numbers.Real))", "numbers.Real.register(S)", ""),
        (f"{made}\n{rules}", "return tile(S())", "numbers.Real.register(S)", ""),
        (made, "return str(copy.copy(S()).k)", "copyreg.pickle(S, lambda _: (T, ()))", ""),
    ]
    _follows(project, cases)


def test_a_mock_just_after_a_disk_hit_is_followed(project):
    main = """
        import pathlib, kernelcache, probe
        from unittest import mock
        @kernelcache.jit_cache
        def build(): return pathlib.Path("data").read_text()
        first = build()
        with mock.patch("pathlib.Path.read_text", lambda _: "mocked"):
            probe.report([first, build()])
    """
    project.write("main.py", main), project.write("data", "real")
    assert [project.run("main.py").result for _ in range(3)] == [["real", "mocked"]] * 3


def test_a_memory_hit_follows_files_when_nothing_is_stored(project):
    project.env["KERNELCACHE_DISABLE"] = "1"
    made = "import pathlib; (P := pathlib.Path('CFG.txt')).write_text('64')"
    _follows(project, [(made, "return P.read_text()", "P.write_text('128')", "")])


def test_many_objects_that_no_key_can_hold_are_read_in_one_pass(project):
    main = """
        import cProfile, pstats, kernelcache, probe
        VIEWS = [{0: str(n)}.values() for n in range(500)]
        with cProfile.Profile() as profile:
            kernelcache.jit_cache(lambda: str(*VIEWS[7]))()
        called = pstats.Stats(profile).stats.items()
        probe.report(sum(row[1] for (_, _, name), row in called if name == "add_named"))
    """
    project.write("main.py", main)
    assert 0 < project.run().result < 50


def test_an_object_that_raises_hides_no_edit_of_those_after_it(project):
    main = """
        import kernelcache, probe

        class Refusing(type):
            def __getattribute__(cls, name): raise RuntimeError(name)
        class Odd(metaclass=Refusing): pass

        def first(held=Odd): pass
        def second(): return TILE
        VIEWS = [{0: first}.values(), {0: second}.values()]

        @kernelcache.jit_cache
        def build(): return [*VIEWS[1]][0]()

        TILE = 64
        results = [build()]
        TILE = 128
        probe.report([*results, build()])
    """
    project.write("main.py", main)
    assert project.run().result == [64, 128]
