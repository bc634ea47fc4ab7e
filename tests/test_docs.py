"""The README and docs/ name only things that exist: pages, headings, files, messages and public names."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import pipecompile

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCE_FOLDERS = [ROOT / "pipecompile", ROOT / "passes"]
TOP_FOLDERS = ["pipecompile", "passes", "tests", "benchmarks", "examples", "docs", ".ci"]

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    """The page without its blocks of code."""
    return re.sub(r"^ *```.*?^ *```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    found = set()
    for heading in re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE):
        text = re.sub(r"\]\([^)]*\)", "", heading)
        found.add(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return found


def links(page):
    """The targets of the page's relative links."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def named_paths(page):
    """The paths in the page that begin with a folder of the repository or of the package."""
    folders = list(TOP_FOLDERS)
    for source in SOURCE_FOLDERS:
        folders += [path.parent.name for path in source.glob("*/__init__.py")]
    first = "|".join(map(re.escape, folders))
    paths = re.findall(rf"(?<![\w/.$-])(?:{first})/[\w./*-]*", read(page))
    return [path.rstrip(".") for path in paths]


def literal_text(node):
    """What a string literal says, with a NUL for each of an f-string's fields. Empty for any other node."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.JoinedStr):
        return "".join(literal_text(part) or "\0" for part in node.values)
    return ""


def source_strings():
    """The package's string literals, without its docstrings."""
    strings = set()
    for folder in SOURCE_FOLDERS:
        for path in folder.rglob("*.py"):
            for statement in ast.walk(ast.parse(read(path))):
                if not isinstance(statement, ast.Expr):
                    strings.update(literal_text(child) for child in ast.iter_child_nodes(statement))
    return strings


@every_page
def test_links_resolve(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@every_page
def test_named_files_exist(page):
    missing = []
    for path in named_paths(page):
        if not any(any(base.glob(path)) for base in [ROOT, *SOURCE_FOLDERS]):
            missing.append(path)
    for module in re.findall(r"python -m ((?:benchmarks|tests|pipecompile)[\w.]*\w)", read(page)):
        path = ROOT / module.replace(".", "/")
        if not path.with_suffix(".py").exists() and not (path / "__main__.py").exists():
            missing.append(module)
    assert missing == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert [page.name for page in DOCS.glob("*.md") if page not in linked] == []


def test_troubleshooting_quotes_real_messages():
    quotes = []
    for line in read(DOCS / "troubleshooting.md").splitlines():
        if line.startswith(">"):
            quotes += re.findall(r"`([^`]+)`", line)
    assert quotes

    strings, unknown = source_strings(), []
    for quote in quotes:
        pattern = re.compile(".*".join(re.escape(part.strip()) for part in quote.split("…")))
        if not any(pattern.search(string) for string in strings):
            unknown.append(quote)
    assert unknown == []


def test_public_names_are_documented():
    names = [*pipecompile.__all__, *inspect.signature(pipecompile.compile).parameters]
    names += [name for name in dir(pipecompile.Pipeline) if not name.startswith("_")]
    assert undocumented(names, DOCS / "api.md") == []

    assert undocumented(inspect.signature(pipecompile.plan_layers).parameters, DOCS / "planning.md") == []
    for record in (pipecompile.Hardware, pipecompile.LayerCost):
        assert undocumented([field.name for field in dataclasses.fields(record)], DOCS / "costs.md") == []


def undocumented(names, page):
    code = " ".join(re.findall(r"`+([^`]+)`+", read(page)))
    words = set(re.findall(r"\w+", code))
    return [name for name in names if name not in words]
