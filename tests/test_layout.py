"""The rules of the repository that import-linter does not see."""

import ast
from collections import defaultdict

from tests.support.launching import ROOT


def parsed(folder):
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in sorted((ROOT / folder).rglob("*.py"))}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_tests_import_neither_each_other_nor_the_benchmarks():
    found = [
        f"{path} imports {name}"
        for path, tree in parsed("tests").items()
        for name in imported_names(tree)
        if name.startswith("benchmarks") or (name.startswith("tests.") and ".test_" in name)
    ]
    assert not found


def test_one_name_is_one_class():
    files = defaultdict(set)
    for path, tree in (parsed("pipecompile") | parsed("passes")).items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].add(str((ROOT / path).resolve().relative_to(ROOT)))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
