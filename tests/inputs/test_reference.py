"""A monkeypatch counts alike, whether the cache or the compiler was imported first."""

import pytest

PASSES = """
    import collections, os, typing
    from compiler.tables import SIZES

    LIMIT, WIDTH = 4, int(os.environ.get("COMPILER_WIDTH", 32))
    ORDER = [name for name in sorted(dir(os)) if name.startswith("getc")] + ["last"]
    COSTS, RULES = collections.OrderedDict(add=1), {"fuse": 1, "split": 2}
    MASK = (1 << 46) - 4
    CACHE, count = {}, 0
    T, P = typing.TypeVar("T"), typing.ParamSpec("P")

    def scaling(factor):
        def scale(x):
            return x * factor
        return scale

    def counting():
        calls = 0
        def bump():
            nonlocal calls
            global count
            calls, count = calls + 1, count + 1
            CACHE[calls] = calls
        return bump

    double, triple, bump = scaling(2), scaling(3), counting()
    BY_ID = {id(scaling): "scaling"}

    def lower(x, fast=False, *, level=2): return x + 1
    def emit(x, fast=False, *, level=2): return x[:2] in {"a", "b"}

    class Rule:
        WIDTHS = {0: 1}
        def __init__(self, cost):
            self.cost = cost
        def apply(self): pass
        @property
        def size(self): return 1
        @property
        def other(self): return 2

    class Fused(Rule):
        def fuse(self):
            self.WIDTHS = {0: 4}

    cheap, dear, first, second = Rule(1), Rule(2), object(), object()
"""
MAIN = """
    import sys, probe
    from kernelcache._host import adapters, imports

    adapters.table()["own"] = adapters.Adapter("own", "", after=(), patchable=["compiler"])
    if sys.argv[1] == "early":
        imports.copy_modules(["compiler"])
    from compiler import passes as p
    p.bump()
    exec(bytes.fromhex(sys.argv[2]))  # so that no search of the program's text could find it

    from kernelcache._adapters.patches import Patches
    from kernelcache._engine import finding
    from kernelcache.adapter import Inputs, Uncacheable
    patches = Patches(["compiler"], bool)
    try:
        patches.add(Inputs())
        probe.report([one.label.replace("compiler.passes.", "") for one in patches.found()])
    except Uncacheable as error:
        probe.report(str(error))
"""
PATCHES = {
    "pass": [],
    "p.lower, p.emit = p.emit, p.lower": ["monkeypatch of emit", "monkeypatch of lower"],
    "p.double, p.triple = p.triple, p.double": ["monkeypatch of double", "monkeypatch of triple"],
    "p.Rule.size = p.Rule.other": ["monkeypatch of Rule.size"],
    "p.Fused.apply = p.Fused.fuse": ["monkeypatch of Fused.apply"],
    "del p.Fused.fuse": ["monkeypatch of Fused.fuse"],
    "p.LIMIT += 1": ["monkeypatch of LIMIT"],
    "p.ORDER.reverse()": ["monkeypatch of ORDER"],
    "p.COSTS['add'] = 2": ["monkeypatch of COSTS"],
    "p.RULES['fuse'] = p.RULES.pop('fuse')": ["monkeypatch of RULES"],
    "p.MASK -= 8": ["monkeypatch of MASK"],
    "p.Rule.WIDTHS[0] = 2": ["monkeypatch of Rule.WIDTHS"],
    "p.SIZES['a'].append(2)": ["monkeypatch of compiler.tables.SIZES"],
    "p.SIZES = {'a': [2]}": ["monkeypatch of SIZES"],
    "p.lower.__defaults__ = (True,)": ["definition of lower"],
    "p.lower.__kwdefaults__['level'] = 3": ["definition of lower"],
    "p.cheap.cost = p.dear.cost": ["field cheap.cost"],
}


@pytest.fixture
def run(project):
    project.write("compiler/__init__.py", "from compiler import passes")
    project.write("compiler/tables.py", "SIZES = {'a': [1]}")
    project.write("compiler/passes.py", PASSES)
    project.write("main.py", MAIN)

    def run(start, patch="pass", **env):
        return project.run("main.py", start, patch.encode().hex(), env=env).result

    return run


@pytest.mark.parametrize("start", ["early", "late"])
def test_each_kind_of_rearrangement_is_found(run, start):
    assert {patch: run(start, patch) for patch in PATCHES} == PATCHES
    assert "definition of lower" in run(start, "p.lower.__code__ = p.emit.__code__")
    assert "monkeypatch of cheap" in run(start, "p.cheap = p.dear")
    assert "definition of scaling.<locals>.scale" in run(
        start, "p.double.__closure__[0].cell_contents = 5"
    )
    assert run(start, "p.first = p.second") != []
    mixed = run(start, "p.Fused.__bases__ = (type('Mixed', (p.Rule,), {}),)")
    assert "definition of Fused.__bases__" in mixed
    assert run(start, "p.cheap.__class__ = type('Mine', (type(p.cheap),), {})") != []


def test_a_host_imports_again_once_for_each_value_of_a_variable(project, run):
    project.edit("compiler/tables.py", "SIZES", "open('imports', 'a').write('x')\nSIZES")
    assert [run("late", COMPILER_WIDTH=width) for width in ("8", "8", "16", "16")] == [[]] * 4
    assert (project.root / "imports").read_text() == "x" * (4 + 2)
    assert run("late", "p.WIDTH = 8", COMPILER_WIDTH="16") == ["monkeypatch of WIDTH"]


def test_with_no_second_import_nothing_is_cached(project, run):
    project.edit("compiler/tables.py", "SIZES", "import sys\nassert sys.argv[1:], 'no job'\nSIZES")
    assert run("early") == []
    assert run("late") == (
        "compiler was imported before the cache started, and a second import to compare failed "
        "(ImportError: compiler.tables: AssertionError: no job)"
    )
