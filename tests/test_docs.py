"""The manual names only pages, commands, flags and settings that exist."""

import ast
import re
from pathlib import Path

import click
import pytest

import kernelcache
from kernelcache import _cli
from kernelcache._base.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_VARIABLES = {f"KERNELCACHE_{name.upper()}" for name in Settings._fields}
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
