"""`kernelcache.adapter`, as another package uses it."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
from harness import TESTS

import kernelcache
from kernelcache import adapter
from kernelcache._host import adapters

MAIN = """
    import ctypes, os, probe, tinycc
    tinycc.build("scale.c", f"scale{os.getpid()}.so", ["-Iinclude"])
    probe.report(ctypes.CDLL(f"./scale{os.getpid()}.so").scale(7))
"""
CC = '#!/bin/sh\necho @compile >&2\nexec gcc "$@"\n'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    source = shutil.copytree(TESTS / "../examples/adapter", tmp_path_factory.mktemp("a") / "copy")
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", folder, source], check=True, capture_output=True)
    return folder


@pytest.fixture
def run(project, site):
    project.write("main.py", MAIN)
    project.write("scale.c", '#include "factor.h"\nint scale(int x) { return x * FACTOR; }')
    project.write("include/factor.h", "#define FACTOR 2")
    project.write("bin/cc", CC).chmod(0o755)
    project.env["PYTHONPATH"] += f":{site}"
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"

    def run(**env):
        done = project.run_cached(env=env)
        assert done.warnings == []
        return done.result, done.compiles

    return run


def test_the_installed_example_compiles_once_for_each_state_of_its_inputs(project, run):
    assert (run(), project.reason()) == ((14, 1), "first compile")
    assert run() == (14, 0)
    project.edit("include/factor.h", "2", "3")
    assert (run(), project.reason()) == ((21, 1), "factor.h changed")
    project.edit("include/factor.h", "3", "2")
    assert run() == (14, 0)
    project.write("factor.h", "#define FACTOR 4")  # it hides the other
    assert (run(), project.reason()) == ((28, 1), "factor.h is new")
    project.edit("bin/cc", "exec gcc", "exec gcc -fwrapv")
    assert (run(), project.reason()) == ((28, 1), "compiler cc changed")
    assert run(KERNELCACHE_ADAPTERS="-tinycc") == (28, 1)


def test_the_example_gets_locks_bundles_and_remotes(project, run):
    remote = f"file://{project.base}/remote"
    command = ("-m", "kernelcache", "run", "--", sys.executable, "main.py")
    racers = [project.start(*command, env={"KERNELCACHE_REMOTE": remote}) for _ in range(4)]
    assert sum(racer.finish().compiles for racer in racers) == 1
    project.edit("include/factor.h", "2", "3")
    run(KERNELCACHE_REMOTE=remote)
    project.cli("bundle", "../all.bundle", "scale")
    for factor in (3, 2):
        project.write("include/factor.h", f"#define FACTOR {factor}")
        for name, value in (("REMOTE", remote), ("READ_ONLY", "../all.bundle")):
            new_host = {"KERNELCACHE_DIR": project.base / f"{name}{factor}"}
            assert run(**new_host, **{f"KERNELCACHE_{name}": value}) == (7 * factor, 0)


def test_enable_finds_it_and_a_broken_adapter_costs_one_warning(project, run):
    project.write("bad/bad-1.dist-info/METADATA", "Name: bad\nVersion: 1")
    project.write("bad/bad-1.dist-info/entry_points.txt", "[kernelcache.adapters]\nbad = no:Such")
    project.env["PYTHONPATH"] += f":{project.root}/bad"
    enabled = project.run("-c", "import kernelcache; kernelcache.enable(); import main")
    twice = project.cli("run", "--", "sh", "-c", '"$0" main.py && "$0" main.py', sys.executable)
    assert (enabled.compiles, twice.compiles, twice.results) == (1, 0, [14, 14])
    for (warning,) in (enabled.warnings, twice.warnings):
        assert "the adapter bad (no:Such) does not load" in warning


def test_our_adapters_are_entry_points_too():
    registered = {point.name: point.load() for point in entry_points(group=adapters.GROUP)}
    assert registered == adapters.table()


class Graph(adapter.Compile):
    """A library that keeps several results for a key, and chooses among them itself."""

    op, dsl = "graph", "test"

    def __init__(self, size):
        self.size = size

    def key(self, inputs):
        inputs.value("source", b"graph")

    def build(self, out, inputs):
        inputs.value("guard", self.size)
        (out.folder / "bin").mkdir()
        (out.folder / "bin/tool").write_text(f"#!/bin/sh\necho {self.size}")
        (out.folder / "bin/tool").chmod(0o755)
        out.meta["size"] = self.size

    def load(self, artifact):
        if artifact.meta["size"] != self.size:
            raise adapter.Miss(f"size was {artifact.meta['size']}, now {self.size}")
        return artifact


def test_get_and_put_keep_a_folder_for_each_variant(tmp_path):
    with kernelcache.capture() as events:
        for graph in (Graph(1), Graph(2)):
            with pytest.raises(adapter.Miss):
                adapter.get(graph)
            adapter.put(graph)
        folder = adapter.get(Graph(1)).unpack(tmp_path / "one")
        private = adapter.get(Graph(2))
    assert subprocess.check_output(f"{folder}/bin/tool") == b"1\n"
    folder = private.unpack()
    assert subprocess.check_output(f"{folder}/bin/tool") == b"2\n"
    del private
    assert not os.path.exists(folder)
    assert [(event.outcome, event.reason) for event in events] == [
        ("compiled", "first compile"),
        ("compiled", "size was 1, now 2"),
        *[("disk_hit", "")] * 2,
    ]
    with kernelcache.no_compile(), pytest.raises(kernelcache.CompileForbidden):
        adapter.get(Graph(3))


def test_a_depfile_names_inputs(tmp_path):
    header, builds = tmp_path / "it's a.h", []
    header.write_text("1")
    (tmp_path / "k.c").write_text(f'#include "{header.name}"')

    class Preprocess(adapter.Compile):
        op, dsl = "k", "test"

        def key(self, inputs):
            inputs.program("gcc")

        def build(self, out, inputs):
            builds.append(self)
            command = ["gcc", "-E", "-P", "-MD", "-MP", "-MF", tmp_path / "k.d", tmp_path / "k.c"]
            out.add("text", text := subprocess.check_output(command))
            inputs.depfile(tmp_path / "k.d")
            return text

        def load(self, artifact):
            return artifact["text"]

    for text in "1121":
        header.write_text(text)
        assert int(adapter.cached(Preprocess())) == int(text)
    assert len(builds) == 2


@pytest.mark.parametrize("meanwhile", ["", "from lib import compile", "wrap"])
def test_an_adapter_loads_at_first_use_and_sees_every_call(project, meanwhile):
    project.write("lib.py", "def compile(n):\n    return [n]\n")
    wrapped = "inner = lib.compile\nlib.compile = lambda n: [*inner(n), 'theirs']"
    project.write(
        "main.py",
        f"""
import kernelcache, lib, probe
from kernelcache import adapter

def install():
    installs.append(1)
    adapter.wrap(lib, "compile", lambda original, n: [*original(n), "ours"])

installs = []
kernelcache.enable()
adapter.FirstUse("lib", ["lib:compile"], install)
compile = lambda n: lib.compile(n)
{wrapped if meanwhile == "wrap" else meanwhile}
probe.report([len(installs), compile(1), compile(2), len(installs)])
""",
    )
    last = ["ours", "theirs"] if meanwhile == "wrap" else ["ours"]
    assert project.run().result == [0, [1, *last], [2, *last], 1]


THREADS = """
import kernelcache, lib, probe, threading
from kernelcache import adapter

def call_meanwhile(name):
    threads.append(threading.Thread(target=lambda: found.append(getattr(lib, name)())))
    threads[-1].start()
    threads[-1].join(0.05)

def install():
    call_meanwhile("compile"), call_meanwhile("link")
    adapter.wrap(lib, "compile", lambda original: f"ours {original()}")
    call_meanwhile("compile")
    lib.link = (lambda original: lambda: f"ours {original()}")(lib.link)
    adapter.wrap(lib, "inner", lambda original: "hooked")

threads, found = [], []
kernelcache.enable()
adapter.FirstUse("lib", ["lib:compile", "lib:link"], install)
found.append(lib.compile())
for thread in threads:
    thread.join()
probe.report([*found, lib.link()])
"""


def test_a_call_on_another_thread_waits_until_the_adapter_is_installed(project):
    project.write("lib.py", "def inner(): ...\ncompile, link = lambda: inner(), lambda: inner()")
    project.write("main.py", THREADS)
    assert project.run().result == ["ours hooked"] * 5
