"""What a cached function reads while it runs counts, with no declaration.

Each case's `value()` gives 2. After the first file's 2 becomes 3, so must the cache.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
from forks import Server, new_folder
from harness import Project, needs

import kernelcache
from kernelcache._inputs import files
from kernelcache._inputs.files import packages
from kernelcache._model.errors import Uncacheable

MAIN = """
import kernelcache, probe, sys
from kernel import value

@kernelcache.jit_cache
def build(n):
    probe.compiled()
    return str(int(value())).encode()

probe.report([build(int(n)) for n in sys.argv[1:] or "12"])
"""
START = """\
import asyncio, ctypes, functools, glob, importlib.resources, json, multiprocessing, os, pkgutil
import queue, shutil, subprocess, sys, tempfile, threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import check_output as out
HERE = Path(__file__).parent
"""
CC = {"tools/bin/mycc": "#!/bin/sh\necho 2"}
N = {"n.txt": "2"}
HEADER = {"include/n.h": "#define N 2", "k.c": '#include "n.h"\nN'}
ATTEMPT = "def attempt(f, *args):\n  try: f(*args)\n  except OSError: pass"
DECLARE = "kernelcache.depends_on('main.py')"
GENERATOR = {"gen.py": "import sizes\nprint(sizes.N)"}


def reads(files, expression, setup=""):
    return files | {"kernel.py": f"{START}{setup}\ndef value(): return {expression}"}


CASES = {
    "json": reads({"t.json": '{"k": 2}'}, "json.load(open('t.json'))['k']"),
    "path": reads(N, "(HERE / 'n.txt').read_bytes()"),
    "resource": reads(
        {"pkg/n": "2", "pkg/__init__.py": ""},
        "importlib.resources.files('pkg').joinpath('n').read_text()",
    ),
    "package data": reads({"pkg/n": "2", "pkg/__init__.py": ""}, "pkgutil.get_data('pkg', 'n')"),
    "exec": reads({"cfg": "N = 2"}, "exec(open('cfg').read(), ns := {}) or ns['N']"),
    "below the temporary folder": reads(
        N,
        "TemporaryFile(dir=HERE).close() or Named(dir=HERE).close() or open('n.txt').read()",
        "from tempfile import TemporaryFile, NamedTemporaryFile as Named",
    ),
    "created only if absent": reads(
        N,
        "create() or open('n.txt').read()",
        "def create():\n  try: open('n.txt', 'x').write('1')\n  except FileExistsError: pass",
    ),
    "linked only if absent": reads(
        N | {"usual": "1"}, "attempt(os.link, 'usual', 'n.txt') or open('n.txt').read()", ATTEMPT
    ),
    "replaced only if there is a new one": reads(
        N, "attempt(os.replace, 'new', 'n.txt') or open('n.txt').read()", ATTEMPT
    ),
    "folder that is there already": reads(
        {"built/n": "2"},
        "attempt(os.rename, tempfile.mkdtemp(), 'built') or open('built/n').read()",
        ATTEMPT,
    ),
    "appended to by a shell": reads(N, "out(': >> n.txt\\ncat n.txt', shell=True)"),
    "copied only if absent": reads(
        N | {"usual": "1"}, "out('cp -n usual n.txt\\ncat n.txt', shell=True)"
    ),
    "option that names no output": reads(N, "out(['grep', '[0-9]', '-o', 'n.txt'])"),
    "pool in a module that it imports": reads(
        N | {"lazy.py": f"{START}pool = ThreadPoolExecutor(1)"},
        "later().pool.submit(Path('n.txt').read_text).result()",
        "def later():\n  import lazy\n  return lazy",
    ),
    "descriptor": reads(N, "os.read(os.open('n.txt', os.O_RDONLY), 1)"),
    "below a descriptor": reads(
        {"d/n": "2", "n": "1"}, "os.read(os.open('n', 0, dir_fd=os.open('d', 0)), 1)"
    ),
    "resolved": reads(N, "Path('n.txt').resolve().read_text()"),
    "header that a library's macro names": reads(
        {
            "site-packages/lib/tiles/small": "#define N 2",
            "site-packages/lib/names.h": "#define ROOT lib/tiles\n#define IN(name) <ROOT/name>",
            "site-packages/lib/all.h": "#include <lib/names.h>\n#include IN(SIZE)",
            "k.c": "#define SIZE small\n#include <lib/all.h>\nN",
        },
        "out('gcc -E -P -Isite-packages/ k.c'.split())",
    ),
    "copy": reads(N, "open(shutil.copy('n.txt', tempfile.mkdtemp())).read()"),
    "link": reads(
        N, "os.symlink(HERE / 'n.txt', n := tempfile.mkdtemp() + '/n') or open(n).read()"
    ),
    "another folder": reads({"d/n": "2"}, "[os.chdir('d'), open('n').read(), os.chdir('..')][1]"),
    "lru_cache": reads(N, "read()", "read = functools.cache(lambda: open('n.txt').read())"),
    "lru_cache, imported late": {
        **N,
        "lazy.py": "import functools\n@functools.cache\ndef read(): return open('n.txt').read()",
        "kernel.py": "def value():\n  import lazy\n  return lazy.read()",
    },
    "inner cached function": reads(
        N,
        "inner()",
        "import kernelcache\ninner = kernelcache.jit_cache(lambda: open('n.txt').read())",
    ),
    "new pool": reads(N, "ThreadPoolExecutor().submit(Path('n.txt').read_text).result()"),
    "running pool": reads(
        N,
        "pool.submit(Path('n.txt').read_text).result()",
        "pool = ThreadPoolExecutor(1); pool.submit(int).result()",
    ),
    "forked pool": reads(
        N, "multiprocessing.get_context('fork').Pool(1).apply(Path('n.txt').read_text)"
    ),
    "template": reads(
        {"k.j2": "{{ 2 }}"},
        "env.get_template('k.j2').render()",
        "import jinja2\nenv = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE))",
    ),
    "template that was included before the call": reads(
        {"i.j2": "2", "k.j2": "{% include 'i.j2' %}"},
        "env.get_template('k.j2').render()",
        "import jinja2\nenv = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE))\n"
        "env.get_template('k.j2').render()",
    ),
    "template from text": reads(
        N, "jinja2.Template(open('n.txt').read()).render()", "import jinja2"
    ),
    "declared": reads(
        N,
        "kernelcache.depends_on('n.txt') or out(['perl', '-e', 'open F, q(n.txt); print <F>'])",
        "import kernelcache",
    ),
    "variable in a shell": reads(CC, "out('$TOOLS/bin/mycc', shell=True)"),
    "cwd": reads(CC, "out(['./mycc'], cwd='tools/bin')"),
    "PATH": reads(CC, "out(['mycc'], env={'PATH': f'{HERE}/tools/bin'})"),
    "env": reads(CC, "out(['env', 'PATH=tools/bin', 'mycc'])"),
    "copied variables": reads(CC, "out(['tools/bin/mycc'], env={**os.environ, 'LC_ALL': 'C'})"),
    "asyncio": reads(
        CC,
        "asyncio.run(start())",
        "async def start():\n  child = await asyncio.create_subprocess_exec('tools/bin/mycc', "
        "stdout=-1)\n  return (await child.communicate())[0]",
    ),
    "program, by a Popen that was rebound since": reads(
        CC,
        "Popen('tools/bin/mycc', stdout=-1).communicate()[0]",
        "from subprocess import Popen\nsubprocess.Popen = lambda *a, **k: Popen(*a, **k)",
    ),
    "program on a pool": reads(CC, "ThreadPoolExecutor().submit(out, 'tools/bin/mycc').result()"),
    "wrapper": reads(
        CC | {"cc": '#!/bin/bash\nset -e\nexec "$(dirname "$0")/tools/bin/mycc" "$@" # why'},
        "out(['./cc'])",
    ),
    "system": reads(CC, "os.system('tools/bin/mycc >made') or open('made').read()"),
    "file of a script": reads(N | {"cc": "#!/bin/sh\ncat <n.txt"}, "out('./cc')"),
    "named file": reads(N, "out(['cat', 'n.txt'])"),
    "header": reads(HEADER, "out(['gcc', '-E', '-P', f'-I{HERE}/include', 'k.c'])"),
    "header, by a global flag": reads(
        HEADER, "out(['gcc', '-E', '-P', *FLAGS, 'k.c'])", "FLAGS = [f'-I{HERE}/include']"
    ),
    "header of piped source": reads(
        HEADER, "out('gcc -E -P -Iinclude -'.split(), input=b'#include <n.h>\\nN')"
    ),
    "header of written source": reads(
        HEADER,
        "(k := Path(tempfile.mkdtemp(), 'k.c')).write_text('#include <n.h>\\nN') "
        "and out(['gcc', '-E', '-P', '-Iinclude', k])",
    ),
    "Python's script": reads({"gen.py": "print(2)"}, "out([sys.executable, 'gen.py'])"),
    "Python's script, by #!": reads({"gen": f"#!{sys.executable}\nprint(2)"}, "out('./gen')"),
    "Python's module": reads({"sizes.py": "N = 2"} | GENERATOR, "out([sys.executable, 'gen.py'])"),
    "Python's file, in a shell": reads(
        N | GENERATOR | {"sizes.py": "N = open('n.txt').read()"},
        "out(f'{sys.executable} gen.py', shell=True, env={'LC_ALL': 'C'})",
    ),
    "Python by system": reads(
        {"sizes.py": "N = 2"} | GENERATOR,
        "os.system(f'{sys.executable} gen.py >made') or open('made').read()",
    ),
    "version": reads(
        {"fast-1.dist-info/METADATA": "Name: fast\nVersion: 2"},
        "version('fast')",
        "from importlib.metadata import version",
    ),
}


@functools.cache
def _server(config):
    first = Project(new_folder(config))
    first.write("main.py", START + "import kernelcache\nkernelcache.jit_cache(lambda: b'')()")
    config.add_cleanup((server := Server(first, "main.py")).stop)
    return server


@pytest.fixture
def run(project, pytestconfig):
    def run(*args, **env):
        return project.run("main.py", *args, env=env, popen=_server(pytestconfig).popen)

    project.env |= {"TOOLS": "tools", "TMPDIR": project.base}
    project.write("main.py", MAIN)
    return run


def write(project, files):
    for name, text in files.items():
        project.write(name, text + "\n" * ("." in name)).chmod(0o755)


@pytest.mark.parametrize("case", CASES)
def test_an_edit_is_seen_and_a_move_is_not(case, project, run):
    if "template" in case:
        pytest.importorskip("jinja2")
    write(project, CASES[case])
    assert (first := run()).result == ["2", "2"]
    project.root = shutil.move(project.root, project.base / "moved")
    again = run(HOME="/nonexistent", USER="other")
    compiles = 2 * case.startswith(("Python", "declared"))  # such a program may use the path
    assert (again.result, again.compiles, first.warnings) == (["2", "2"], compiles, []), (
        project.reason()
    )
    project.edit(next(iter(CASES[case])), "2", "3")
    assert run(2).result == ["3"]  # in the first run, a memo answered for this one


APPEARS = {
    "exists": ("2 + os.path.exists('new')", "new"),
    "is_file": ("2 + (HERE / 'new').is_file()", "new"),
    "listing": ("1 + len(os.listdir('d'))", "d/new"),
    "glob": ("1 + len(glob.glob('d/*'))", "d/new"),
    "glob of a name": ("2 + len([*HERE.glob('*/x.json')])", "d/x.json"),
    "below a descriptor": ("2 + os.access('new', os.F_OK, dir_fd=os.open('d', 0))", "d/new"),
    "__has_include of a macro": (
        "out('gcc -E -P -Id -'.split(), input=b'#define H <new.h>\\n#if __has_include(H)\\n3\\n"
        "#else\\n2\\n#endif')",
        "d/new.h",
    ),
    "which": ("2 + bool(shutil.which('new-compiler'))", "bin/new-compiler"),
    "module": ("2 + bool(importlib.util.find_spec('fastpath'))", "fastpath.py"),
    "failed open": ("2 + (subprocess.call(['cat', 'new.txt'], stderr=-3) == 0)", "new.txt"),
}


@pytest.mark.parametrize("case", APPEARS)
def test_what_was_looked_for_in_vain_counts(case, project, run):
    expression, name = APPEARS[case]
    write(project, reads({"d/old": ""}, expression, "import importlib.util"))
    project.env["PATH"] += f":{project.root}/bin"
    assert [run().compiles for _ in range(2)] == [2, 0]
    write(project, {name: ""})
    assert run().result == ["3", "3"]
    os.remove(project.root / name)
    assert ((again := run()).result, again.compiles) == (["2", "2"], 0)


BLIND = {
    "unknown program": ("out(['perl', '-e', 'open F, q(n.txt); print <F>'])", "runs perl"),
    "isolated Python": (
        "out([sys.executable, '-I', '-c', 'print(open(\"n.txt\").read())'])",
        "python",
    ),
    "computed command": ("out('$(echo cat) n.txt', shell=True)", "one simple command"),
    "pipe": ("out('cat k.c | gcc -E -P -', shell=True)", "one simple command"),
    "pattern": ("out('cat n.t*', shell=True)", "one simple command"),
    "shell builtin": ("out('eval cat n.txt', shell=True)", "the shell's eval"),
    "sed": ("out(['sed', '-n', 'r n.txt', 'k.c'])", "runs sed"),
    "awk": ("out(['awk', 'BEGIN { getline n < \"n.txt\"; print n }'])", "runs awk"),
    "option of a tool": ("out(['grep', '-rhx', '2'])", "option -rhx is not known"),
    "flag of a compiler": ("out('gcc -E -P -Btools k.c'.split())", "flag -Btools is not known"),
    "flag in a flag": (
        "out('gcc -E -P -Wp,-iprefix,. k.c'.split())",
        "flag -iprefix is not known",
    ),
    "locked command": ("out(['flock', './k.c', 'cat', 'n.txt'])", "runs flock"),
    "spawned pool": (
        "multiprocessing.get_context('spawn').Pool(1).apply(Path('n.txt').read_text)",
        "by spawn",
    ),
}


@pytest.mark.parametrize("case", BLIND)
def test_where_reads_cannot_be_seen_nothing_is_stored_and_the_reason_says_so(case, project):
    expression, reason = BLIND[case]
    write(project, reads(N | {"k.c": '#include "n.txt"'}, expression))
    project.write("main.py", MAIN.replace("probe.report", "__name__ != '__main__' or probe.report"))
    first = project.run("main.py", 1)
    assert (first.result, len(first.warnings), project.entries("result")) == (["2"], 1, [])
    assert reason in project.reason() and "depends_on" in project.reason()


UNREPEATABLE = {
    "kernel's file": ("open('/proc/uptime').read() and 2", "", "reads /proc/uptime"),
    "device": ("open('/dev/urandom', 'rb').read(1) and 2", "", "reads /dev/urandom"),
    "descriptor": ("os.pread(FD, 1, 0)", "FD = os.open('n.txt', 0)", "open before the call"),
    "mapped": ("mmap(FD, 0)[:]", "from mmap import mmap\nFD = os.open('n.txt', 2)", "mmap|before"),
    "C library": ("2 + 0 * ctypes.CDLL(None).getuid()", "", "the C library"),
    "a tool's input": ("out(['cat']) or 2", "", "standard input"),
    "a Python's input": (
        "out([sys.executable, '-c', 'import sys; print(sys.stdin.read() or 2)'])",
        "",
        "standard input",
    ),
    "attributes": ("2 + 0 * len(os.listxattr('n.txt'))", "", "listxattr"),
}


@pytest.mark.parametrize("case", UNREPEATABLE)
def test_a_read_that_cannot_be_repeated_stores_nothing(case, project, run):
    expression, setup, reason = UNREPEATABLE[case]
    write(project, reads(N, expression, setup))
    assert (run(1).result, project.entries("result")) == (["2"], [])
    assert re.search(reason, project.reason())


@pytest.mark.parametrize(
    "expression", ["os.readlink('now')", "os.path.realpath('now')", "(HERE / 'now').resolve().name"]
)
def test_the_target_of_a_link_counts_where_it_is_used_as_text(expression, project, run):
    write(project, reads({"v2/n": "", "v3/n": ""}, f"{expression}[-1]"))
    for target, compiles in [("v2", 1), ("v2", 0), ("v3", 1)]:
        (project.root / "now").unlink(missing_ok=True)
        (project.root / "now").symlink_to(target)
        assert ((now := run(1)).result, now.compiles) == ([target[-1]], compiles)


def test_a_permission_and_the_size_of_a_listed_file_count(project, run):
    sizes = "sum(item.stat().st_size for item in os.scandir('d'))"
    write(project, reads({"d/n": "xx", "tool": ""}, f"{sizes} + 10 * os.access('tool', os.X_OK)"))
    assert [run(1).compiles for _ in range(2)] == [1, 0]
    project.write("d/n", "xxx")
    assert run(1).result == ["13"]
    (project.root / "tool").chmod(0o644)
    assert run(1).result == ["3"]


def test_a_status_that_a_library_function_compares_counts(project, run):
    write(project, reads({"a/n": "", "b/n": ""}, "2 + Path('current').samefile('b')"))
    (project.root / "current").symlink_to("a")
    assert [run(1).compiles for _ in range(2)] == [1, 0]
    (project.root / "current").unlink()
    (project.root / "current").symlink_to("b")
    assert run(1).result == ["3"]


def test_the_time_of_a_source_counts_if_it_asks_for_it(project, run):
    write(project, reads({"k.c": "__TIMESTAMP__"}, "out(['gcc', '-E', '-P', 'k.c'])[-6:-2]"))
    for year in (1971, 1972):
        os.utime(project.root / "k.c", ((year - 1969.5) * 365 * 86400,) * 2)
        assert run(1).result == [str(year)]


COPIES = {
    "copy": "shutil.copy('d/tool', to + '/tool')",
    "copytree": "shutil.copytree('d', to, dirs_exist_ok=True)",
    "link": "os.link('d/tool', to + '/tool')",
    "cp": "out(['cp', '-r', 'd/.', to])",
    "child": "out([sys.executable, '-c', f'import shutil; shutil.copy(\"d/tool\", {to!r})'])",
}
USES = {
    "access": "os.access(to + '/tool', os.X_OK)",
    "stat": "os.stat(to + '/tool').st_mode & 1",
    "run": "out([to + '/tool'])",
}


@pytest.mark.parametrize(
    ("copy", "use"), [*((copy, "access") for copy in COPIES), ("copy", "stat"), ("copy", "run")]
)
def test_the_mode_of_a_copy_counts_as_that_of_its_original(copy, use, project, run):
    staged = f"""
def staged():
  with tempfile.TemporaryDirectory() as to:
    {COPIES[copy]}
    try: return {USES[use]}
    except OSError: return 0"""
    write(project, reads({"d/tool": "#!/bin/sh\necho 1"}, "staged()", staged))
    assert [(one.result, one.compiles) for one in (run(1), run(1))] == [(["1"], 1), (["1"], 0)]
    (project.root / "d/tool").chmod(0o644)
    assert run(1).result == ["0"]


STATUS = {
    "fstat": "os.fstat(os.open('a', 0)).st_nlink",
    "sameopenfile": "os.path.sameopenfile(os.open('a', 0), os.open('b', 0))",
    "samestat": "os.path.samestat(os.stat('a'), os.stat('b')) and os.stat('a').st_size",
    "inode": "len({one.inode() for one in os.scandir() if one.name in ('a', 'b')})",
    "index": "os.stat('a')[3]",
    "index beside a name": "os.stat('a')[3] + os.stat('a').st_size",
    "named index": "os.stat('a')[stat.ST_NLINK] + os.stat('a').st_size",
    "getattr": "getattr(os.stat('a'), 'st_nlink') + os.stat('a').st_size",
    "method": "os.stat('a').__getitem__(3) + os.stat('a').st_size",
    "map": "[*map(os.stat, 'a')][0][3] + os.stat('a').st_size",
    "other name": "ask(os.stat) + os.stat('a').st_size",
    "eval": "eval('os.stat(\"a\")[3]') + os.stat('a').st_size",
    "item": "sum(one.stat()[3] + one.stat().st_size for one in os.scandir('d'))",
    "item passed on": "sum(links(one) + one.stat().st_size for one in os.scandir('d'))",
    "item by getattr": "sum(getattr(one, 'stat')()[3] for one in os.scandir('d'))",
    "child": "out([sys.executable, 'child.py', 'stat'])",
    "child's item": "out([sys.executable, 'child.py', 'item'])",
    "child's time": "out([sys.executable, 'child.py', 'time'])",
}


@pytest.mark.parametrize("way", STATUS)
def test_a_files_status_counts_however_it_is_read(way, project, run):
    helpers = "import stat\ndef links(one): return one.stat()[3]\n"
    helpers += "def ask(f):\n  size = os.stat('b').st_size\n  return f('a')[3] + size"
    child = """
        import os, sys
        def stat(): return os.stat("a").st_nlink
        def item(): return next(os.scandir("d")).stat().st_nlink
        def time(): return int(os.path.getctime("a") * 1000)
        print(globals()[sys.argv[1]]())
    """
    write(project, reads({"a": "x", "b": "x", "child.py": child}, STATUS[way], helpers))
    (project.root / "d").mkdir(), os.link(project.root / "a", project.root / "d/a")
    run(1)
    before = run(1)
    (project.root / "b").unlink(), os.link(project.root / "a", project.root / "b")
    assert before.compiles == 0 and run(1).result != before.result


@pytest.mark.parametrize(
    "size",
    [
        "os.stat('d/a').st_size * stat.S_ISREG(os.lstat('d/a').st_mode)",
        "Path('d/a').stat().st_size * os.access('d/a', os.R_OK)",
        "os.path.getsize('d/a')",
        "in_variable()",
        "sum(one.stat().st_size for one in os.scandir('d'))",
    ],
)
def test_a_files_time_does_not_count_where_other_fields_are_named(size, project, run):
    helper = "import stat\ndef in_variable():\n  stat = os.stat('d/a')\n  return stat.st_size"
    write(project, reads({"d/a": "xx"}, size, helper))
    run(1), os.utime(project.root / "d/a", (1e9, 1e9))
    assert ((now := run(1)).result, now.compiles) == (["2"], 0)


def test_the_umask_counts_for_the_mode_of_an_output(project, run):
    mask = "os.umask(int(os.environ.pop('MASK')))"
    mode = "def mode(d): return Path(d.name, 'n').touch() or os.stat(d.name + '/n').st_mode & 7"
    write(project, reads({}, "mode(tempfile.TemporaryDirectory())", f"{mask}\n{mode}"))
    assert [run(1, MASK=0).compiles for _ in range(2)] == [1, 0]
    assert run(1, MASK=2).result == ["4"]


def test_a_write_through_a_memory_map_counts(project):
    main = """
        import kernelcache, mmap, pathlib, probe
        from kernelcache._inputs import files
        files.RACY_NS = 0  # in place of a wait
        (path := pathlib.Path("table")).write_bytes(b"1")
        table = mmap.mmap((file := path.open("r+b")).fileno(), 1)
        build = kernelcache.jit_cache(lambda: pathlib.Path("table").read_text())
        for digit in b"23":  # only a page's first write changes the file's times
            table[0] = digit
            probe.report(build())
    """
    project.write("main.py", main)
    assert project.run().results == ["2", "3"]


def test_a_file_that_native_code_is_given_by_path_counts(project, run):
    project.write("n.c", '#include <stdio.h>\nint n(char* p) { return fgetc(fopen(p, "r")) - 48; }')
    project.spawn("gcc", "-shared", "-fPIC", "n.c", "-o", "libn.so").finish()
    call = "ctypes.CDLL(f'{HERE}/libn.so').n(f'{HERE}/{chr(110)}.txt'.encode())"
    write(project, reads(N, f"{DECLARE} or {call}", "import kernelcache"))
    assert [run(1).compiles for _ in range(2)] == [1, 0]
    project.write("n.txt", "3")
    assert (run(1).result, project.reason()) == (["3"], "n.txt changed")


def test_a_member_of_a_thin_archive_counts_and_a_linker_script_is_refused(project, run):
    def build(number):
        project.write("lib/n.c", f'char n[] = "N={number}";')
        project.spawn("gcc", "-c", "n.c", cwd=project.root / "lib").finish()

    build(2)
    project.spawn("ar", "rcT", "libn.a", "n.o", cwd=project.root / "lib").finish()
    link = "out(['gcc', '-shared', '-Wl,-u,n', '-Llib', '-ln', '-o', so := mkdtemp() + '/n.so'])"
    read = "[n for n in (2, 3) if b'N=%d' % n in open(so, 'rb').read()][0]"
    write(project, reads({}, f"{link} or {read}", "from tempfile import mkdtemp"))
    assert [run(1).compiles for _ in range(2)] == [1, 0]
    build(3)
    assert (run(1).result, project.reason()) == (["3"], "n.o changed")
    project.write("lib/libn.a", "INPUT(lib/n.o)")
    assert run(1).result == ["3"] and "libn.a is a script" in project.reason()


@pytest.mark.parametrize("variable", ["CPATH", "LIBRARY_PATH"])
def test_a_folder_of_a_search_path_counts_only_once_it_exists(variable, project, run):
    write(project, reads(HEADER, "out('gcc -E -P -idirafter include k.c'.split())"))
    module = project.base / "module"
    assert [run(1, **{variable: value}).compiles for value in (None, module, module)] == [1, 0, 0]
    module.mkdir(), (module / "n.h").write_text("#define N 3")
    appeared = run(1, **{variable: module})
    assert (appeared.result, appeared.compiles) == (["3" if variable == "CPATH" else "2"], 1)


def test_a_variable_that_only_c_has_counts(project, run):
    setup = "if 'HIDDEN' in os.environ: os.putenv('CPATH', 'other')"
    expression = "out('gcc -E -P -idirafter include k.c'.split())"
    write(project, reads(HEADER | {"other/n.h": "#define N 3"}, expression, setup))
    assert [run(1, HIDDEN=value).result for value in (None, 1)] == [["2"], ["3"]]
    assert "CPATH set outside os.environ" in project.reason()


def test_a_tool_that_is_given_its_input_is_stored(project, run):
    python = "out([sys.executable, '-c', 'print(input())'], input=b'2')"
    write(project, reads(N, f"out(['cat'], input=b'2') and out(['cat', 'n.txt']) and {python}"))
    assert [(one.result, one.compiles) for one in (run(1), run(1))] == [(["2"], 1), (["2"], 0)]


def test_a_link_to_a_header_differs_from_a_copy(project, run):
    sources = {"a.h": "#pragma once\nx\n", "k.c": '#include "a.h"\n#include "b.h"\n'}
    write(project, reads(sources, "out('gcc -E -P k.c'.split()).count(b'x')"))
    (twin := project.root / "b.h").symlink_to("a.h")
    assert run(1).result == ["1"]
    twin.unlink(), twin.write_text(sources["a.h"]), os.utime(twin, (1e9, 1e9))
    assert run(1).result == ["2"]


def test_a_prefix_that_is_looked_up_in_copied_variables_counts(project, run):
    setup = "def total(env): return sum(int(v) for k, v in env.items() if k.startswith('TILE_'))"
    write(
        project, reads({}, "subprocess.call('true', env=(e := dict(os.environ))) + total(e)", setup)
    )
    assert [run(TILE_M=2, JOB=job).compiles for job in "ab"] == [2, 0]
    assert run(TILE_M=2, TILE_N=1).result == ["3", "3"]


def test_compilers_that_take_turns_each_compile_once(project, run):
    write(project, reads({}, "out(os.environ['cc'.upper()])"))
    write(project, {"a": "#!/bin/sh\necho 2", "b": "#!/bin/sh\necho 3"})
    runs = [run(1, CC=f"./{name}") for name in "abab"]
    assert [(r.result, r.compiles) for r in runs] == [
        (["2"], 1),
        (["3"], 1),
        (["2"], 0),
        (["3"], 0),
    ]


def test_a_loaded_library_counts_with_those_that_it_needs(project, run):
    def build(number):
        for command in (
            f"echo 'int inner() {{ return {number}; }}' | gcc -shared -xc - -o libinner.so",
            "echo 'int inner(); int n() { return inner(); }' | gcc -shared -fPIC -xc - "
            "-o libn.so -L. -linner -Wl,-rpath,'$ORIGIN'",
        ):
            subprocess.run(command, shell=True, check=True, cwd=project.root)

    write(
        project, reads({}, DECLARE + " or ctypes.CDLL(f'{HERE}/libn.so').n()", "import kernelcache")
    )
    build(2)
    assert [run().compiles for _ in range(2)] == [2, 0]
    build(3)
    assert (run(2).result, project.reason()) == (["3"], "libinner.so changed")


def test_a_copy_of_a_checkout_sees_a_file_that_it_names_in_the_original(project, run):
    write(project, reads(N, f"open('{project.root}/n.txt').read()"))
    run()
    original, project.root = project.root, shutil.copytree(project.root, project.base / "copy")
    (original / "n.txt").write_text("3")
    assert run().result == ["3", "3"]


def test_a_path_argument_may_move_unless_it_is_used_as_text(project, run):
    main = """
        import kernelcache, probe, subprocess
        from pathlib import Path
        @kernelcache.jit_cache
        def build(source, flag):
            probe.compiled()
            return subprocess.check_output(["gcc", "-E", "-P", flag, source], text=True).strip()
        @kernelcache.jit_cache
        def measure(path): return str(len(path))
        here = Path(__file__).absolute().parent
        probe.report([build(here / "k.c", f"-I{here}/include"), measure(f"{here}/k.c")])
    """
    write(project, HEADER | {"main.py": main})
    length = int(run().result[1])
    project.root = shutil.move(project.root, project.base / "project2")
    assert ((moved := run()).result, moved.compiles) == (["2", str(length + 1)], 0)
    project.edit("include/n.h", "2", "3")
    assert run().result[0] == "3"


PLACES = """
import inspect, kernelcache, os, probe, sys, tempfile, zlib
from subprocess import check_output as out
from pathlib import Path
from types import SimpleNamespace
HERE = Path(__file__).parent
config, TABLE = SimpleNamespace(root=str(HERE), n=2), {"k": HERE / "n.txt"}
def beside(name): return HERE / name
def size(text): return len(text)
def read(n, path): return n * 2, open(path).read()
def by_default(path=HERE): return path.name
def late():
    import lazy
    return lazy.NAME
def flags():
    command = ["cat"]
    command.append(f"{HERE}/n.txt")
    return os.popen(" ".join(command)).read()

def failed():
    try: open(HERE / "none")
    except OSError as error: return len(str(error))
def asserted():
    with tempfile.NamedTemporaryFile() as made:
        out(["gcc", "-c", HERE / "k.c", "-o", made.name])
        return zlib.crc32(open(made.name, "rb").read())

def run(title, value, *args):
    def build(*args): return str(value(*args))
    build.__qualname__ = title
    cached = kernelcache.jit_cache(build)
    return cached(*args) == build(*args), cached.cache_info().misses
def given(path): return open(path).read() + str(len(path))

tied = [
    lambda: len(__file__),
    lambda: HERE.name,
    lambda: "moved" in config.root,
    lambda: TABLE["k"].read_text() + TABLE["k"].parent.name,
    lambda: size(str(beside("n.txt"))),
    lambda: len(os.path.abspath(".")),
    lambda: len(inspect.getfile(size)),
    lambda: by_default(),
    lambda: late(),
    lambda: sum(1 for _ in str(HERE)),
    lambda: open(HERE / "n.txt").name.count("e"),
    lambda: failed(),
    lambda: os.path.exists("%.9s" % HERE),
    lambda: 1 if {str(HERE): 1}.get("/a") else 0,
    lambda: (HERE.parent / "n.txt").exists(),
    lambda: len(out(["wc", "-c", HERE / "n.txt"])),
    lambda: len(out(["gcc", "-E", "-xc", HERE / "n.txt"])),
    lambda: len(out([sys.executable, "size.py"])),
    lambda: asserted(),
]
free = [
    lambda: beside("n.txt").read_text(),
    lambda: read(config.n, os.path.join(config.root, "n.txt")),
    lambda: len(TABLE["k"].read_text()),
    lambda: flags(),
    lambda: len(out(["gcc", "-E", "-P", "-xc", "%s/n.txt" % HERE, "-I{}".format(HERE)])),
    lambda: [path.read_text() for path in sorted(HERE.glob("*.txt"))],
]
found = [run(f"f{index}", value) for index, value in enumerate(tied + free)]
probe.report([found[: len(tied)], found[len(tied) :]])
cached = kernelcache.jit_cache(given)
probe.report(cached(f"{HERE}/n.txt") == given(f"{HERE}/n.txt"))
"""


def test_a_value_that_is_computed_from_the_projects_path_does_not_move_with_it(project, run):
    write(project, N | {"main.py": PLACES, "lazy.py": "NAME = __file__.split('/')[-2]"})
    project.write("size.py", "import os\nprint(os.getcwd())")
    project.write("k.c", "#include <assert.h>\nvoid f(int n) { assert(n); }")
    assert run().warnings == []
    project.root = shutil.move(project.root, project.base / "moved")
    assert run().results == [[[[True, 1]] * 19, [[True, 0]] * 6], True]
    assert "the place of the project changed" in project.reason()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_counts_with_its_source_headers_and_variables(project, run):
    write(project, {"n.h": "#define N 2", "k.cu": '#include "n.h"\n__device__ int n = N;'})
    write(
        project, reads({}, "subprocess.call('nvcc -ptx k.cu'.split()) + len(open('k.ptx').read())")
    )
    assert [run(1).compiles for _ in range(2)] == [1, 0]
    project.edit("n.h", "2", "3")
    assert (run(1).compiles, project.reason()) == (1, "n.h changed")
    assert run(1, PTXAS_FLAGS="-O1").compiles == 1
    assert project.reason() == "variable PTXAS_FLAGS was unset, now -O1"


def test_a_swapped_libdevice_is_named(project, run):
    write(project, {"cuda/bin/nvcc": "", "cuda/nvvm/libdevice/libdevice.10.bc": "1"})
    shutil.copy(shutil.which("echo"), project.root / "cuda/bin/nvcc")
    write(project, reads({}, "out(['cuda/bin/nvcc', '2'])"))
    run(1)
    project.edit("cuda/nvvm/libdevice/libdevice.10.bc", "1", "2")
    assert run(1).compiles == 1 and "libdevice.10.bc changed" in project.reason()


def test_the_order_of_a_dict_or_of_keywords_counts():
    by_dict = kernelcache.jit_cache(lambda table: ", ".join(table))
    by_keywords = kernelcache.jit_cache(lambda **table: ", ".join(table))
    for _ in range(2):
        assert [by_dict({"x": 1, "n": 2}), by_dict({"n": 2, "x": 1})] == ["x, n", "n, x"]
        assert [by_keywords(x=1, n=2), by_keywords(n=2, x=1)] == ["x, n", "n, x"]
        by_dict.cache_clear(), by_keywords.cache_clear()


@pytest.mark.parametrize("result", ["text \udc80", (b"\0", "name", (1, 2.0, None, b""))])
def test_text_and_tuples_are_stored(result):
    build = kernelcache.jit_cache(lambda: result)
    build(), build.cache_clear()
    assert (repr(build()), build.cache_info().misses) == (repr(result), 0)


TORCH = """
import torch, kernelcache, probe
from torch import get_autocast_dtype
from torch.backends import cudnn
from torch.backends.cuda import matmul

def late():
    import torch
    return torch.get_num_threads()

CASES = {
    (lambda: torch.backends.cuda.matmul.fp32_precision): "matmul.fp32_precision = 'tf32'",
    (lambda: matmul.allow_fp16_accumulation): "matmul.allow_fp16_accumulation = True",
    (lambda: cudnn.allow_tf32): "cudnn.allow_tf32 = False",
    (lambda: getattr(cudnn, "benchmark")): "cudnn.benchmark = True",
    (lambda: get_autocast_dtype("cpu")): "torch.set_autocast_dtype('cpu', torch.half)",
    (lambda: torch.is_autocast_enabled("cpu")): "torch.set_autocast_enabled('cpu', True)",
    (lambda: torch.backends.cuda.math_sdp_enabled()): "torch.backends.cuda.enable_math_sdp(False)",
    (lambda: torch.empty(1).dtype): "torch.set_default_dtype(torch.double)",
    (lambda: torch._C._get_fp32_precision_getter("cuda", "conv")):
        "cudnn.conv.fp32_precision = 'ieee'",
    late: "torch.set_num_threads(7)",
}
for number, (read, change) in enumerate(CASES.items()):
    build = kernelcache.jit_cache(lambda: str(read()))
    first = build(); build.cache_clear(); build()
    hits = build.cache_info().hits
    exec(change); build.cache_clear()
    probe.report([hits, build() != first])
"""


@needs("torch")
def test_torchs_settings_count_without_a_list_of_them(project):
    project.write("main.py", TORCH)
    assert project.run().results == [[1, True]] * 8 + [[0, True], [1, True]]


def test_a_project_in_the_cuda_namespace_counts_by_itself(project):
    write(project, {"site/cuda/newdsl/__init__.py": "N = (lambda: 2)"})
    write(
        project,
        {"kernel.py": "from cuda.newdsl import N\ndef value(): return N()", "main.py": MAIN},
    )
    project.env["PYTHONPATH"] += f":{project.root}/site"
    assert [project.run().compiles for _ in range(2)] == [2, 0]
    project.edit("site/cuda/newdsl/__init__.py", "2", "3")
    assert project.run().result == ["3", "3"]


def test_amd_gpus_get_separate_entries(project):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs mounts")
    write(project, {"kernel.py": "def value(gpu=None): return gpu.gcnArchName if gpu else 2"})
    project.write("main.py", MAIN)
    mounted = ("unshare", "-m", "sh", "-c", 'mount --bind class /sys/class && exec "$0" main.py 1')
    compiles = []
    for version in (90402, 90500, 90402):
        project.write("class/kfd/kfd/topology/nodes/1/properties", f"gfx_target_version {version}")
        env = {"CUDA_VISIBLE_DEVICES": ""}
        compiles.append(project.spawn(*mounted, sys.executable, env=env).finish().compiles)
    assert compiles == [1, 1, 0]
    assert "target was gfx942, now gfx950" in project.events()[1]["reason"]


UPGRADES = {
    "hard link": "os.remove(old); os.link('new.py', old)",
    "same size and time": "open(old, 'w').write(open('new.py').read()); os.utime(old, (1, 1))",
}


@pytest.mark.parametrize("how", UPGRADES)
def test_a_compiler_replaced_under_a_process_poisons_nothing(how, project):
    write(project, {"helion/__init__.py": "def n(): return 2", "new.py": "def n(): return 3"})
    write(project, {"kernel.py": "import helion\ndef value(): return helion.n()"})
    for name in ("helion/__init__.py", "new.py"):
        os.utime(project.root / name, (1, 1))
    upgrade = f"import os; old = 'helion/__init__.py'; {UPGRADES[how]}\nprobe.report"
    project.write("main.py", MAIN.replace("probe.report", upgrade))
    assert project.run().result == ["2", "2"]
    project.write("main.py", MAIN)
    assert project.run().result == ["3", "3"]


def test_a_package_that_was_counted_is_seen_to_change_before_a_later_store(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RACY_NS", 0)
    monkeypatch.setattr(packages, "_LOOK_EVERY", -1)
    for changed in ("inner/old.py", "inner/new.py", "../extra"):
        monkeypatch.setattr(packages, "_counted", {})
        (folder := tmp_path / changed.replace("/", "") / "tool").joinpath("inner").mkdir(
            parents=True
        )
        (folder / "inner/old.py").write_text("2")
        time.sleep(0.05)  # for a later timestamp
        packages.installed_digest("tool", str(folder), lambda _: False, [str(folder / "../extra")])
        packages.check_counted()
        (folder / changed).write_text("3")
        with pytest.raises(Uncacheable, match="tool was changed"):
            packages.check_counted()


def test_a_wheels_record_does_not_vouch_for_a_patched_binary(project, run):
    script = "#!/bin/sh\necho 2\nexit\n" + "#" * (2 << 20)
    write(project, reads({"site/cc": script}, "out('site/cc')"))
    project.write("site/cc-1.dist-info/RECORD", f"cc,sha256={'A' * 43},{len(script)}\n")
    for number in "23":
        project.write("site/cc", script.replace("2", number))
        os.utime(project.root / "site/cc", (1, 1))
        assert run(1).result == [number]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_an_annotation_may_name_what_is_not_imported(project, run):
    write(project, {"kernel.py": "class C:\n  n: Missing = 2\ndef value(): return C.n"})
    assert [run().compiles for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("result", ["'out/n'", "('n', b'out/n')", "'out'", "b'in out/n'"])
def test_a_result_that_names_an_output_hits_only_while_that_is_as_it_was_left(project, result):
    source = f"""
        import os, shutil, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            probe.compiled()
            shutil.rmtree("out", ignore_errors=True), os.mkdir("out"), shutil.copy("n.txt", "out/n")
            return {result}

        build()
        probe.report(open("out/n").read())
    """
    project.write("main.py", source)
    for number, compiles in [("1", 1), ("1", 0), ("2", 1), ("1", 1)]:
        project.write("n.txt", number)
        assert ((run := project.run()).result, run.compiles) == (number, compiles)
    shutil.rmtree(project.root / "out")
    assert project.run().result == "1"


def test_beside_a_header_that_a_macro_names_only_headers_count_and_show_lists_them(project, run):
    files = {"n.h": "#define N 2", "k.c": "#include H\nN"}
    write(project, reads(files, """out(['gcc', '-E', '-P', '-DH="n.h"', 'k.c'])"""))
    assert run(1).result == ["2"]
    project.write("run.log", "")
    assert run(1).compiles == 0
    for number in "32":
        project.write("n.h", f"#define N {number}")
        assert run(1).result == [number]
    shown = project.cli("show", "build", "--json").json()
    assert shown["entry"] == project.events()[-1]["entry"]  # a hit, and not the newest file
    assert {"k.c", "n.h", "gcc"} <= {os.path.basename(one["name"]) for one in shown["read"]}
    assert "n.h" in project.cli("show", "build").stdout


def test_a_header_that_is_only_tested_for_through_a_macro_counts(project, run):
    tests = ("__has_include(A)", "HAS_INCLUDE(B)", 'FOUND("c.h")', "FOUND(D)")
    wrappers = [f"#define {name}(x) __has_include(x)" for name in ("HAS_INCLUDE", "FOUND")]
    lines = ['#define A "a.h"', "#define B <b.h>", '#define D "d.h"', *wrappers, "0"]
    lines += [f"#if {test}\n1\n#endif" for test in tests]
    call = "str(str(out(['gcc', '-E', '-P', '-Iinc', 'k.c'])).count('1'))"
    write(project, reads({"inc/other": "", "k.c": "\n".join(lines)}, call))
    assert run(1).result == ["0"]
    for count, name in enumerate("abcd", 1):
        project.write(f"inc/{name}.h", "")
        assert run(1).result == [str(count)]
    assert run(1).compiles == 0


def test_each_spelling_of_an_include_counts(project, run):
    spellings = [
        *('#include /* tile */ "H"', '# /* a\nb */ include "H"', '#include/**/"H"'),
        *('#include \\\n  "H"', '#\\\ninclude "H"', '#inc\\ \r\nlude "H"', '#include "\\\nH"'),
        *('%:include "H"', '??=include "H"', '#\finclude\v"H"', 'int a;\r#include "H"\r'),
        *('#define M /* c */ "H"\n/* c */ #include /**/ M// c', '#define M "\\\nH"\n#include M'),
    ]
    # Installed, or a macro would make every header of the project count.
    folder = "site-packages/lib"
    for number, text in enumerate(spellings):
        project.write(f"{folder}/{number}.h", text.replace("H", f"n{number}.h") + "\n#undef M\n")
        project.write(f"{folder}/n{number}.h", "")
    source = "".join(f"#include <{number}.h>\n" for number in range(len(spellings)))
    call = f"str(str(out('gcc -E -P -w -std=c11 -I{folder} k.c'.split())).count('7'))"
    write(project, reads({"k.c": source}, call))
    assert [run(1).compiles for _ in "ab"] == [1, 0]
    for number, text in enumerate(spellings):
        project.write(f"{folder}/n{number}.h", "7")
        assert run(1).result == [str(number + 1)], text


def test_a_folder_that_is_moved_and_then_read_is_never_stale(project, run):
    there = "os.rename('d', 'e'), open('e/n').read(), os.rename('e', 'd')"
    write(project, reads({"d/n": "2"}, f"({there})[1]"))
    assert run(1).result == ["2"] and "moves the folder d" in project.reason()
    project.write("d/n", "3")
    assert run(1).result == ["3"]


def test_a_compiler_that_prints_its_output_hits_and_follows_its_headers(project):
    main = """
        import subprocess, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            probe.compiled()
            return subprocess.check_output(["gcc", "-S", "k.c", "-o", "-"], text=True)

        probe.report("4242" in build())
    """
    project.write("main.py", main), project.write("k.c", '#include "k.h"\nint n = N;')
    project.write("k.h", "#define N 1")
    runs = [project.run("main.py") for _ in range(2)]
    project.write("k.h", "#define N 4242")
    runs.append(project.run("main.py"))
    assert [(run.result, run.compiles) for run in runs] == [(False, 1), (False, 0), (True, 1)]
