"""Private names of torch and transformers stay in `pipecompile/compat/`, so that an upgrade has one place to mend."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = ("torch", "transformers", "peft", "trl", "bitsandbytes")
PYTHONS_OWN = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_current_frames", "_exit", "_getframe"}
"""Documented members of named tuples, `sys` and `os`."""
OPERATOR_NAMESPACES = ("aten", "torch.ops")
BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
PRIVATE_MODULE = re.compile(rf"\b(?:{'|'.join(LIBRARIES)})(?:\.\w+)*\._(?!_)\w*")


def is_private(name):
    return name.startswith("_") and name != "_" and not name.startswith("__")


def own_names(tree):
    """The members that this file's classes define, which its code may use on any of their instances."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            names.update(member.name for member in node.body if isinstance(member, ast.FunctionDef))
            names.update(ast.unparse(member.target) for member in node.body if isinstance(member, ast.AnnAssign))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def attribute_use(node):
    """The owner, as source, and the name, of `x.name`, `getattr(x, "name")` or `vars(x)["name"]`."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            return ast.unparse(owner), name
        case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(value=str(name)), *_]):
            return (ast.unparse(owner), name) if function in BY_NAME else None
        case ast.Subscript(value=ast.Call(func=ast.Name(id="vars"), args=[owner]), slice=ast.Constant(value=str(name))):
            return ast.unparse(owner), name
    return None


def private_names(source):
    """Each use of a private name, with its line.

    Source does not tell an object's type. So a private attribute counts as a library's unless a class in this
    source defines it.
    """
    tree = ast.parse(source)
    allowed = PYTHONS_OWN | own_names(tree)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
            yield from ((node.lineno, path) for path in paths if PRIVATE_MODULE.match(path))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            paths = PRIVATE_MODULE.findall(node.value)
            yield from ((node.lineno, path) for path in paths if not path.startswith("torch.ops."))
        elif use := attribute_use(node):
            owner, name = use
            if not is_private(name) or owner in ("self", "cls") or owner.startswith(OPERATOR_NAMESPACES):
                continue
            if name not in allowed or owner.partition(".")[0] in LIBRARIES:
                yield node.lineno, f"{owner}.{name}"


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "from transformers import _utils as utils",
        "torch._C.DisableTorchFunction()",
        "tensor._version",
        "parametrize._inject_property(module, name)",
        "getattr(target, '_schema', None)",
        "vars(module)['_modules']",
        "logging.getLogger('torch._subclasses.fake_tensor')",
    ],
)
def test_a_private_name_is_found(source):
    assert len(list(private_names(source))) == 1


@pytest.mark.parametrize(
    "source",
    [
        "aten._to_copy.default, torch.ops.aten._softmax, 'torch.ops.aten._softmax'",
        "torch.__version__, point._replace(x=1), self._anything",
        "class Ours:\n    def same(self, other):\n        self._key = other._key",
        "'A docstring may speak of torch._C.'",
    ],
)
def test_other_underscores_are_let_through(source):
    assert not list(private_names(source))


def test_no_private_name_is_used_outside_compat():
    files = {file.resolve() for folder in ("pipecompile", "passes") for file in (ROOT / folder).rglob("*.py")}
    sources = {file: file.read_text(encoding="utf-8") for file in sorted(files) if file.parent.name != "compat"}
    assert len(sources) > 100
    found = [
        f"{file.relative_to(ROOT.resolve())}:{line}: {name}"
        for file, source in sources.items()
        for line, name in private_names(source)
    ]
    assert not found, "move these to pipecompile/compat/, each with a test:\n" + "\n".join(found)
