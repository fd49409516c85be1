"""Modules that were installed with no .pyc get their bytecode from the cache."""

import os
import shutil
import sys

import pytest
from harness import needs

# Counts at Python's compiler, which announces each run to audit hooks.
MAIN = """
    import os, sys, probe
    def count(event, args):
        if event == "compile" and "/installed/" in str(args[1]):
            if "importlib" in sys._getframe(1).f_code.co_filename:  # a traceback compiles too
                probe.compiled()
    sys.addaudithook(count)
    exec(sys.argv[1])
"""
ALL = "import big; [__import__(f'big.m{n}') for n in range(%d)]"


@pytest.fixture
def project(project):
    project.site = project.base / "installed/site-packages"
    project.write(project.site / "big/__init__.py", "")
    for n in range(10):
        project.write(project.site / f"big/m{n}.py", f"def f():\n    assert 0\n    return {n}\n")
    project.write("main.py", MAIN)
    project.env["PYTHONPATH"] += f":{project.site}"
    project.job = lambda code, *flags, **options: project.run_cached(
        *flags, "main.py", code, **options
    )
    return project


def test_a_bundle_serves_a_moved_environment_and_tracebacks_name_its_paths(project):
    project.write(project.site / "single.py", "def f():\n    (lambda: 1 / 0)()\n")
    code = ALL % 10 + "; import single"
    first = project.cli("run", "--bundle", "b", "--", sys.executable, "main.py", code)
    assert (first.compiles, len(project.entries()), project.events()) == (12, 2, [])
    moved = project.site.rename(project.base / "installed/dist-packages")
    env = {"KERNELCACHE_DIR": "/proc/read-only", "KERNELCACHE_READ_ONLY": "b"}
    env["PYTHONPATH"] = project.env["PYTHONPATH"].replace(str(project.site), str(moved))
    run = project.job(f"{code}; single.f()", env=env, check=False)
    assert (run.compiles, run.warnings) == (0, [])
    assert f'File "{moved}/single.py", line 2, in <lambda>\n    (lambda: 1 / 0)()' in run.stderr
    assert not list(moved.rglob("*.pyc"))


def test_a_job_that_only_imports_leaves_a_bundles_kernels_in_it(project):
    kernel = "import kernelcache; kernelcache.jit_cache(lambda: b'kernel')()"
    for code in (kernel, ALL % 2):
        project.cli("run", "--bundle", "b", "--", sys.executable, "main.py", code)
    assert len(project.cli("ls", "b", "--json").json()) == 1


def test_precompile_leaves_its_workers_bytecode_out_of_the_bundle(project):
    project.write(
        "kernels.py", "import big, kernelcache\n@kernelcache.jit_cache\ndef f(): return b''"
    )
    job = [sys.executable, "-c", "import kernels; kernels.f()"]
    project.cli("run", "--record", "r.jsonl", "--", *job)
    shutil.rmtree(project.cache)
    project.cli("precompile", "r.jsonl", "--bundle", "b")
    assert any(b"bytecode of big" in path.read_bytes() for path in project.entries())
    bundle = (project.root / "b").read_bytes()
    assert b"kernels.f" in bundle and b"bytecode of" not in bundle


def test_an_edit_or_an_option_compiles_what_it_changes(project):
    code = ALL % 10 + "; probe.report([big.m3.f(), big.m4.f()])"
    assert project.job(code, check=False).stderr.endswith("AssertionError\n")
    assert (run := project.job(code, "-O")).compiles == 11 and run.result == [3, 4]
    path = project.site / "big/m3.py"
    before = path.stat()
    path.write_text(path.read_text().replace("3", "7"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    runs = [project.job(code, "-O") for _ in range(2)]
    assert [(run.compiles, run.result) for run in runs] == [(1, [7, 4]), (0, [7, 4])]


def test_where_there_are_pyc_files_it_loads_and_stores_nothing(project):
    project.run("-m", "compileall", "-q", project.site)
    project.write("own.py", "")
    code = ALL % 10 + "; import own; probe.report([m for m in sys.modules if 'packs' in m])"
    run = project.job(code)
    assert (run.compiles, run.result, project.entries()) == (0, [], [])


def test_it_can_be_left_out(project):
    for _ in range(2):
        assert project.job(ALL % 1, env={"KERNELCACHE_ADAPTERS": "-bytecode"}).compiles == 2


def test_python_still_writes_its_pyc_files_and_a_target_folder_counts(project):
    target = project.site.rename(project.base / "installed/libs")
    (target / "big-1.0.dist-info").mkdir()
    project.env["PYTHONPATH"] += f":{target}"
    assert project.job(ALL % 10).compiles == 11
    env = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPATH": f"{target}:{project.env['PYTHONPATH']}"}
    assert project.job(ALL % 10, env=env).compiles == 0
    assert project.run("main.py", ALL % 10).compiles == 0


def test_5000_modules_are_a_few_entries_on_a_remote(project):
    for n in range(5000):
        (project.site / f"big/m{n}.py").write_text(f"N = {n}\n")
    (project.base / "remote").mkdir()
    project.env["KERNELCACHE_REMOTE"] = f"file://{project.base}/remote"
    assert project.job(ALL % 5000).compiles == 5001
    # Bytecode holds its file's path, and with a long one these pass the size of a first pack.
    assert len(list(project.base.glob("remote/entries-v1/*/*"))) in (1, 2)
    run = project.job(ALL % 5000 + "; probe.report(big.m4999.N)", env={"KERNELCACHE_DIR": "new"})
    assert (run.compiles, run.result, run.warnings) == (0, 4999, [])


def test_processes_that_start_together_and_need_different_modules_all_store_theirs(project):
    code = f"""if True:
        {ALL % 2}
        import multiprocessing, subprocess
        subprocess.run([sys.executable, "main.py", "import big.m0, big.m5"], check=True)
        child = multiprocessing.get_context("fork").Process(target=__import__, args=["big.m7"])
        child.start(); child.join()
    """
    assert [project.job(code).compiles for _ in range(2)] == [7, 0]


def test_a_process_that_is_killed_has_stored_most(project):
    for n in range(10):
        project.write(project.site / f"big/m{n}.py", f"TEXT = '{str(n) * 400_000}'")
    code = ALL % 10 + "; os.kill(os.getpid(), 9)"
    assert [project.job(code, check=False).compiles for _ in range(2)] == [11, 1]


def test_damage_costs_a_compile_and_a_warning(project):
    project.job(ALL % 10)
    (pack,) = project.entries()
    pack.write_bytes(pack.read_bytes().replace(b"big.m3", b"big.m4"))
    runs = [project.job(ALL % 10) for _ in range(2)]
    assert [(run.compiles, len(run.warnings)) for run in runs] == [(11, 1), (0, 0)]


def test_a_tool_that_rewrites_code_gets_its_own(project):
    project.job(ALL % 4)
    for target in ("builtins.compile", "abc.SourceLoader.__mro__[1].source_to_code"):
        code = f"""if True:
            import builtins, importlib.abc as abc
            original = {target}
            edited = lambda x: x.replace(b"assert 0", b"pass") if type(x) is bytes else x
            {target} = lambda *args, **kwargs: original(*map(edited, args), **kwargs)
            import big.m3; probe.report(big.m3.f())
        """
        assert project.job(code).result == 3


def test_pytest_rewrites_asserts_in_a_module_that_the_cache_holds(project):
    project.write(project.site / "big/checks.py", "def check(n):\n    assert n + 1 == 3\n")
    project.job("import big.checks")
    test = "import pytest\npytest.register_assert_rewrite('big.checks')\nfrom big.checks import *"
    project.write("test_it.py", f"{test}\ndef test(): check(4)")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    run = project.run_cached("-m", "pytest", "-q", env=env, check=False)
    assert "assert (4 + 1) == 3" in run.stdout and run.warnings == []


def test_a_syntax_error_of_the_users_reads_as_without_us(project):
    project.write("broken.py", "def")
    code = "import big, broken"
    said = [
        run.stderr
        for run in (project.job(code, check=False), project.run("main.py", code, check=False))
    ]
    assert said[0] == said[1] and "SyntaxError" in said[0]


@needs("cryptography", "numpy")
def test_an_image_with_no_pyc_at_all_not_even_of_what_a_lookup_imports(project):
    project.cli("keygen", "key")
    project.write(
        "all.py",
        """
        import sys
        names = []
        sys.addaudithook(lambda event, args: event == "compile" and names.append(str(args[1])))
        import json, big.m1, numpy, email.message, cryptography.x509
        print(json.dumps([sum(part in name for name in names) for part in ("/numpy/", "/email/")]))
        """,
    )
    env = {"KERNELCACHE_ENABLE": 1, "PYTHONPYCACHEPREFIX": project.base / "none"}
    env |= {"KERNELCACHE_SIGNING_KEY": "key", "KERNELCACHE_TRUSTED_KEYS": "key.pub"}
    cold = project.run("all.py", env=env)
    shutil.move(project.cache, project.base / "layer")
    warm = project.run("all.py", env=env | {"KERNELCACHE_READ_ONLY": project.base / "layer"})
    assert min(cold.json()) > 5 and (warm.json(), cold.stderr, warm.stderr) == ([0, 0], "", "")
