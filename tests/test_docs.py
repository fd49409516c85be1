"""The manual names only what exists, and its samples that need no GPU do what it says."""

import ast
import json
import os
import re
import shlex
import sys
from pathlib import Path

import click
import pytest
import servers
from harness import needs

import kernelcache
from kernelcache import _cli
from kernelcache._host import recording
from kernelcache._host.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_VARIABLES = {f"KERNELCACHE_{name.upper()}" for name in (*Settings._fields, "enable")}
_CONTEXT = click.Context(_cli.main)
_FLAGS = {
    name: {"--help"}.union(*(param.opts for param in _cli.main.get_command(_CONTEXT, name).params))
    for name in _cli.main.list_commands(_CONTEXT)
}


def prose(page):
    return _BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The words after each `kernelcache` in code, and inline code that starts with a command."""
    spans = re.findall(r"`([^`]+)`", prose(page).replace("\n", " "))
    blocks = [text for language, text in _BLOCK.findall(page.read_text()) if language != "python"]
    for line in [*spans, *"".join(blocks).splitlines()]:
        for found in re.findall(r"(?<![\w/.\"-])kernelcache +([a-z][^#|&;]*)", line):
            yield found.split()
    yield from (words for span in spans if (words := span.split()) and words[0] in _FLAGS)


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", re.sub("`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_commands_and_their_flags_exist(page):
    for name, *words in commands(page):
        assert name in _FLAGS
        ours = " ".join(words).partition("-- ")[0]
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", ours)) <= _FLAGS[name], name


def test_the_variables_in_the_manual_are_the_settings():
    texts = {page.name: page.read_text() for page in PAGES}
    assert set(re.findall(r"\bKERNELCACHE_[A-Z_]+", "".join(texts.values()))) == _VARIABLES
    first_cells = re.findall(r"^\|[^|]*", texts["settings.md"] + texts["sharing.md"], re.MULTILINE)
    assert set(re.findall(r"KERNELCACHE_[A-Z_]+", "".join(first_cells))) == _VARIABLES


@each_page
def test_python_samples_parse_and_use_public_names(page):
    for language, text in _BLOCK.findall(page.read_text()):
        nodes = ast.walk(ast.parse(text)) if language == "python" else ()
        attributes = (node for node in nodes if isinstance(node, ast.Attribute))
        used = {node.attr for node in attributes if ast.unparse(node.value) == "kernelcache"}
        assert used <= {*kernelcache.__all__, "adapter", "instrument", "testing"}


def blocks(name, *languages):
    found = _BLOCK.findall((ROOT / "docs" / name).read_text())
    return [text for language, text in found if language in languages]


def block_with(name, words):
    (text,) = (text for text in blocks(name, "sh", "bash", "python", "toml") if words in text)
    return text


def command_lines(page):
    """The arguments of each `kernelcache` command in a block, up to a pipe or a redirection."""
    for language, text in _BLOCK.findall(page.read_text()):
        lines = text.replace("\\\n", " ") if language not in ("python", "toml") else ""
        for found in re.findall(r"(?m)^(?:\S+ +)*?kernelcache +([a-z][^#|&;>\n]*)", lines):
            yield shlex.split(found)


@each_page
def test_command_lines_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, *words in command_lines(page):
        for word in words:
            if re.fullmatch(r"\w+\.(jsonl|bundle)", word):  # some commands check that it exists
                Path(word).touch()
        _cli.main.get_command(_CONTEXT, name).make_context(name, words)


def shell(project, script):
    """Runs a block as a user would, with this environment's `python` and `kernelcache`."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{project.env['PATH']}"
    return project.spawn("bash", "-ec", script, env={"PATH": path}).finish()


def outcomes(project):
    return [event["outcome"] for event in project.events()]


@pytest.fixture
def job(project):
    """A train.py whose compiler is a function that returns bytes."""
    project.write(
        "train.py",
        """
        import kernelcache

        @kernelcache.jit_cache
        def softmax(n):
            return bytes(n)

        softmax(512), softmax(1024)
        """,
    )
    return project


@needs("nvcc")
def test_the_nvcc_example_sees_an_edited_header(project, memos):
    project.memos = memos
    project.write("build.py", block_with("api.md", "def build_cubin"))
    project.write("factor.h", "#define FACTOR 2\n")
    project.write(
        "scale.cu",
        """
        #include "factor.h"
        __global__ void scale(float* x) { x[blockIdx.x * BLOCK + threadIdx.x] *= FACTOR; }
        """,
    )
    script = block_with("api.md", "python build.py")
    said = shell(project, script).warnings
    assert outcomes(project) == ["compiled", "disk_hit", "compiled"]
    for promised, line in zip(re.findall(r"build\.py +# (.*)", script), said, strict=True):
        assert promised in line


@pytest.mark.slow
@needs("cutlass", "tvm_ffi")
def test_the_first_steps_end_on_a_warm_host(project):
    _install, *steps = blocks("start.md", "sh")
    project.write("examples/quickstart.py", (ROOT / "examples/quickstart.py").read_text())
    script = "".join(steps).replace("$(mktemp -d)", str(project.base / "new-host"))
    assert re.findall(r"compiles: (\d+)", shell(project, script).stdout) == ["1", "0", "0"]


def test_troubleshooting(job):
    check, replace, explain = blocks("troubleshooting.md", "sh")
    said = shell(job, explain).stdout
    assert "argument n was 512, now 1024" in said
    shell(job, check + replace)
    assert outcomes(job)[-2:] == ["compiled", "compiled"]
    assert job.entries("result") == []


def test_a_bundle_serves_an_empty_folder(job):
    shell(job, block_with("sharing.md", "kernelcache import"))
    job.cache = job.env["KERNELCACHE_DIR"] = job.base / "new host"
    shell(job, block_with("sharing.md", "KERNELCACHE_READ_ONLY="))
    assert outcomes(job) == ["disk_hit", "disk_hit"]
    shell(job, block_with("recipes.md", "--prometheus"))
    assert re.search(r'tier="layer".*} 2.0\n', (job.root / "kernelcache.prom").read_text())


@pytest.mark.slow
def test_the_commands_for_a_remote(job):
    job.run("train.py")
    (job.base / "remote").mkdir()
    job.env["KERNELCACHE_REMOTE"] = f"file://{job.base}/remote"
    assert "softmax" in shell(job, block_with("sharing.md", "kernelcache push")).stdout
    assert list(job.base.glob("remote/entries-v1/*/*")) == []


@pytest.mark.slow
def test_the_slurm_recipe_warms_a_second_node(job):
    (job.base / "shared").mkdir()
    script = block_with("recipes.md", "#SBATCH").replace("/shared/kernels", f"{job.base}/shared")
    for node, expected in (("first", "compiled"), ("second", "remote_hit")):
        job.cache = job.base / node
        on_node = script.replace("/tmp/kernelcache-$UID", str(job.cache))
        shell(job, f'srun() {{ "$@"; }}\n{on_node}')
        assert outcomes(job) == [expected] * 2


@pytest.mark.slow
def test_the_ci_recipe_with_no_bucket(job):
    script = block_with("recipes.md", "[ ! -f").replace("pytest", "python train.py")
    for runner, expected in (("first", "compiled"), ("second", "disk_hit")):
        job.cache = job.env["KERNELCACHE_DIR"] = job.base / runner
        shell(job, script)
        assert outcomes(job) == [expected] * 2


@needs("cryptography")
@pytest.mark.parametrize("kind", ["registry", pytest.param("nginx", marks=pytest.mark.slow)])
def test_ci_publishes_what_later_builds_and_pods_use(job, kind):
    server = servers.shared(kind)
    url = server.url() if kind == "registry" else f"{server.url(plain=True)}/kernels.bundle"
    script = block_with("recipes.md", "kernelcache publish").replace("pytest", "python train.py")
    job.cli("keygen", "ci.key")
    job.env = servers.without_clouds(job.env)
    job.env["KERNEL_SIGNING_SECRET"] = (job.root / "ci.key").read_text()
    for branch, expected in (("main", "compiled"), ("feature", "disk_hit")):
        job.cache = job.env["KERNELCACHE_DIR"] = job.base / branch
        shell(job, f"BRANCH={branch}\n" + re.sub(r"oci://\S+", url, script))
        assert outcomes(job) == [expected] * 2
    if kind == "registry":  # a node unpacks the image's layer where the pod mounts it
        server.skopeo("copy", "--src-tls-verify=false", url, f"dir:{job.base}/image")
        (layer,) = json.loads((job.base / "image/manifest.json").read_text())["layers"]
        shell(job, f"mkdir kernels && tar -C kernels -xf ../image/{layer['digest'][7:]}")
        (pod,) = blocks("recipes.md", "yaml")
        variables = dict(re.findall(r'name: (KERNELCACHE_\w+), value: "?/?(\w+)', pod))
        job.cache = job.env["KERNELCACHE_DIR"] = job.base / "pod"
        job.run("train.py", env=variables)
        assert outcomes(job) == ["disk_hit"] * 2


def test_the_projects_file(project):
    project.write("pyproject.toml", block_with("settings.md", "[tool.kernelcache]"))
    run = project.cli("stats", "--json", env={"KERNELCACHE_DIR": None})
    assert run.warnings == []
    assert (run.json()["dir"], run.json()["max_size"]) == (f"{project.root}/.kernels", 20 << 30)


def test_the_sample_of_a_recording_parses():
    (line,) = blocks("formats.md", "json")
    assert recording.parse_line(line.encode()).device.name == json.loads(line)["device"]["name"]


def test_every_name_of_the_adapter_interface_is_in_the_manual():
    text = (ROOT / "docs/adapters.md").read_text()
    in_code = " ".join(re.findall(r"`+([^`]+)`+", text))
    names = kernelcache.adapter.__all__
    assert [name for name in names if not re.search(rf"\b{name}\b", in_code)] == []
    assert all(getattr(kernelcache.adapter, name) is not None for name in names)
