"""Every documented way to turn the cache on, from a built wheel, outside the checkout.

The job's environment has CuTe DSL and no kernelcache, unless a test installs it there.
"""

import glob
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from harness import TESTS, needs

pytestmark = [needs("hatchling", "uv", "pipx"), pytest.mark.xdist_group("installed")]

ROOT = TESTS.parent
# It never names kernelcache. Counting at the compiler is probe's doing.
CUTE_JOB = """
    import numpy, probe, cutlass, cutlass.cute as cute

    @cute.jit
    def triple(x: cute.Tensor):
        x[0] = x[0] * 3

    generic = cutlass.AddressSpace.generic
    like = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,), memspace=generic)
    x = numpy.ones(1, numpy.float32)
    cute.compile(triple, like, options="--enable-tvm-ffi")(x)
    probe.report(x)
"""
STATE = (
    "import sys; ours = sys.modules.get('kernelcache._host.adapters');"
    "print('on' if ours and ours.enabled else 'off')"
)
# What the wheel requires, and what those do.
REQUIRED = ("click", "pygments", "rich", "markdown-it-py", "mdurl", "tomli")


def call(*command, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def repack(name, folder):
    """A wheel of an installed package, so that no test needs an index."""
    for found in list(metadata.distributions(name=name))[:1]:
        stem = f"{name.replace('-', '_')}-{found.version}"
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            for file in found.files:
                if ".." not in file.parts and file.suffix != ".pyc":
                    wheel.write(found.locate_file(file), str(file))


class Installer:
    def __init__(self, base):
        self.base, self.wheels = base, base / "wheels"
        # By way of the source distribution, as `python -m build` does.
        build = [sys.executable, "-m", "hatchling", "build", "-d", str(self.wheels), "-t"]
        subprocess.run([*build, "sdist"], cwd=ROOT, check=True, capture_output=True)
        shutil.unpack_archive(*self.wheels.glob("*.tar.gz"), base / "source", filter="data")
        (self.source,) = (base / "source").iterdir()
        subprocess.run([*build, "wheel"], cwd=self.source, check=True, capture_output=True)
        (self.wheel,) = self.wheels.glob("*.whl")
        for name in REQUIRED:
            repack(name, self.wheels)
        self.offline = ["--no-index", f"--find-links={self.wheels}"]
        self.libraries = base / "libraries"
        self.libraries.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            is_unwanted = "kernelcache" in path.name or "torch" in path.name  # torch is slow
            if not is_unwanted and path.name.partition("-")[0] not in REQUIRED:
                (self.libraries / path.name).symlink_to(path)
        self.bare = self.environment("bare")

    def environment(self, name):
        """Returns its Python, which sees the compilers."""
        call(sys.executable, "-m", "venv", "--without-pip", self.base / name)
        (site,) = (self.base / name).glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(f"import site; site.addsitedir('{self.libraries}')")
        return self.base / name / "bin/python"

    def uv(self, *words):
        folders = {f"UV_{name}_DIR": self.base / name for name in ("TOOL", "TOOL_BIN", "CACHE")}
        call(
            sys.executable, "-m", "uv", *words, "--offline", "--no-config", *self.offline, **folders
        )

    def pip(self, *words):
        call(sys.executable, "-m", "pip", "--isolated", "install", "--no-compile", *words)


@pytest.fixture(scope="module")
def installer(tmp_path_factory):
    return Installer(tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="module")
def python(installer):
    """In an environment that has the wheel."""
    python = installer.environment("with")
    installer.uv("pip", "install", "--python", python, installer.wheel)
    return python


@pytest.fixture(scope="module")
def tool(installer):
    """The command, in an environment of its own."""
    installer.uv("tool", "install", "--python", sys.executable, installer.wheel)
    return installer.base / "TOOL_BIN/kernelcache"


@pytest.fixture
def project(project):
    shutil.copy(TESTS / "probe.py", project.root)
    project.env |= {"PYTHONPATH": None, "PYTHONDONTWRITEBYTECODE": None}
    return project


def shell(project, script, check=True, **variables):
    return project.spawn("bash", "-ec", script, env=variables).finish(check)


def from_pipx(installer):
    home = {f"PIPX_{name}": installer.base / name for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    # pipx would fetch a pip of its own, so it gets uv.
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    words = ("install", "--backend=uv", f"--pip-args={' '.join(installer.offline)}")
    uv = {"UV_CACHE_DIR": installer.base / "CACHE", "UV_OFFLINE": 1, "UV_NO_CONFIG": 1}
    call(sys.executable, "-m", "pipx", *words, installer.wheel, PATH=path, **home, **uv)
    return installer.base / "BIN_DIR/kernelcache"


def from_git(installer):
    git = ("git", "-C", installer.source, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init"], ["add", "."], ["commit", "-m", "The source"]):
        call(*git, *words)
    prefix, url = installer.base / "from-git", f"git+file://{installer.source}"
    installer.pip("--no-build-isolation", *installer.offline, "--target", prefix, url)
    return prefix


@needs("cutlass", "tvm_ffi", "numpy")
def test_each_way_hits_what_the_first_compiled(project, memos, installer, python, tool):
    project.memos = memos
    project.write("job.py", CUTE_JOB)
    bare, own, target = installer.bare, python.with_name("kernelcache"), from_git(installer)
    enable = "import kernelcache; kernelcache.enable(); import job"
    new_host = "KERNELCACHE_DIR=new KERNELCACHE_READ_ONLY=job.bundle"
    first = shell(project, f"{tool} run --bundle job.bundle -- {bare} job.py")
    assert (first.result, first.compiles) == ([3.0], 1)
    for way in (
        f"{own} run -- {python} job.py",
        f"KERNELCACHE_ENABLE=1 PYTHONPATH=/app {python} job.py",
        f'{python} -c "{enable}"',
        f'eval "$({tool} env --export)"; {bare} job.py',
        f"{new_host} {from_pipx(installer)} run -- {bare} job.py",
        f"PYTHONPATH={target} {target}/bin/kernelcache run -- {bare} job.py",
    ):
        run = shell(project, way)
        assert (run.result, run.compiles, run.warnings) == ([3.0], 0, []), way
    assert shell(project, f"{python} job.py").compiles == 1


def test_the_wheel_has_every_file_of_the_source(installer):
    packed = set(zipfile.ZipFile(installer.wheel).namelist())
    files = (path for path in (ROOT / "src").rglob("*.*") if path.suffix != ".pyc")
    missing = {str(path.relative_to(ROOT / "src")) for path in files} - packed
    assert missing <= {"kernelcache/_jobs/site/kernelcache.pth"} and "kernelcache.pth" in packed


@pytest.mark.parametrize(
    ("value", "flag", "state"),
    [(" True\r", "", "on"), ("1", "-I", "on"), ("0", "", "off"), ("", "", "off")],
)
def test_the_variable_as_people_type_it(project, python, value, flag, state):
    run = shell(project, f'{python} {flag} -c "{STATE}"', KERNELCACHE_ENABLE=value)
    assert (run.stdout, run.stderr) == (f"{state}\n", "")


def test_what_env_prints_survives_another_pythonpath_and_can_be_undone(project, python):
    own = python.with_name("kernelcache")
    script = f"""
        export $({own} env)
        PYTHONPATH=/app {python} -c "{STATE}"
        KERNELCACHE_ENABLE=0 {python} -c "{STATE}"
        {own} run -- true
    """
    run = shell(project, script)
    assert (run.stdout, run.stderr) == ("on\noff\n", "")


def test_a_folder_named_kernelcache_does_not_hide_us(project, installer, python, tool):
    project.write("app/kernelcache/lock", "")
    for command in (f"{tool} run -- {installer.bare}", f"KERNELCACHE_ENABLE=1 {python}"):
        run = shell(project, f'{command} -c "{STATE}"', PYTHONPATH="app")
        assert (run.stdout, run.stderr) == ("on\n", "")


def test_a_process_in_which_the_cache_cannot_start_warns_once(project, installer, python, tool):
    project.write("app/kernelcache.py", "")
    cases = {
        f"KERNELCACHE_ENABLE=ja {python}": "expected 1, true",
        f"KERNELCACHE_ENABLE=1 PYTHONPATH=app {python}": "nothing else of that name",
        f'{tool} run -- sh -c \'PYTHONPATH=$PYTHONPATH:app "$0" "$@"\' {installer.bare}': (
            "app/kernelcache.py is damaged or of another version"
        ),
    }
    for old in glob.glob(f"{os.path.dirname(sys.base_prefix)}/[23].[78].*/bin/python"):
        cases[f"{tool} run -- {old}"] = "needs Python 3.10"
    for command, cause in cases.items():
        run = shell(project, f'{command} -c "{STATE}"', PYTHONPATH="/app")
        (warning,) = run.stderr.splitlines()
        assert run.stdout == "off\n" and "cannot start" in warning and cause in warning, command


def test_run_says_when_it_reached_no_python(project, installer, tool):
    project.write("launch.sh", f"PYTHONPATH=src {installer.bare} -c pass")
    project.write("bin/srun", "true").chmod(0o755)
    for flag, command, cause in [
        ("--summary", f"{installer.bare} -I -c pass", "With -I, Python ignores PYTHONPATH"),
        ("--summary", f"{installer.bare} -uS -c pass", "-S skips"),
        ("--bundle b", f"env -i {installer.bare} -c pass", "env drops our variables"),
        ("--bundle b", "bin/srun -N2 python job.py", "`kernelcache run` after srun"),
        ("--summary", "sh launch.sh", "sets PYTHONPATH itself"),
    ]:
        said = shell(project, f"{tool} run {flag} -- {command}").warnings
        assert [cause in line for line in said if "no Python process was reached" in line] == [True]
    assert "reached" not in shell(project, f"{tool} run --summary {installer.bare} -c pass").stderr


def test_run_warns_of_a_launcher_that_shuts_it_out(project, installer, python, tool):
    for line in ("export PYTHONPATH=src", "export PYTHONPATH=${PYTHONPATH:-src}"):
        project.write("launch.sh", f'{line}\npython3 -c "{STATE}"')
        for found, state in ((installer.bare, "off\n"), (python, "on\n")):
            run = shell(project, f"PATH={found.parent}:$PATH {tool} run -- sh launch.sh")
            assert (run.stdout, "will run uncached" in run.stderr) == (state, state == "off\n")


def test_another_packages_adapter_is_found_behind_a_later_pth_file(project, installer):
    python = installer.environment("with-adapter")
    installer.uv("pip", "install", "--python", python, installer.wheel)
    (site,) = python.parent.parent.glob("lib/*/site-packages")
    project.write("src/library.py", "")
    project.write("src/hooks.py", "def install(library): print('installed')")
    declared = (
        "from kernelcache.adapter import Adapter\nIT = Adapter('it', 'hooks', after='library')"
    )
    project.write("src/declared.py", declared)
    project.write(site / "zz.pth", str(project.root / "src"))
    project.write(site / "zz-1.dist-info/METADATA", "Name: zz\nVersion: 1\n")
    project.write(
        site / "zz-1.dist-info/entry_points.txt", "[kernelcache.adapters]\nit = declared:IT"
    )
    run = shell(project, f"{python} -c 'import library'", KERNELCACHE_ENABLE=1)
    assert (run.stdout, run.stderr) == ("installed\n", "")


def test_a_job_is_cached_in_a_working_folder_that_was_deleted(project, installer, tool):
    main = project.write(
        "main.py",
        """
        import subprocess, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            probe.compiled()
            with open(__file__) as file:
                return file.read(1).encode() + subprocess.check_output(["/bin/echo", "built"])

        probe.report(build())
        """,
    )
    script = f"mkdir gone; cd gone; rmdir ../gone; {tool} run -- {installer.bare} {main}"
    runs = [shell(project, script) for _ in range(2)]
    assert [(run.result, run.compiles, run.warnings) for run in runs] == [
        ("\nbuilt\n", compiles, []) for compiles in (1, 0)
    ]
