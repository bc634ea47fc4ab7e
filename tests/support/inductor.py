"""Fixtures for tests of backend="inductor". Each kernel takes seconds to build, so most tests build none."""

from weakref import WeakValueDictionary

import pytest

from pipecompile.compat import inductor as compat
from pipecompile.runtime import inductor


def run_graphs_uncompiled(monkeypatch):
    """Have the graphs that Inductor would be given run as they are. Returns the list that collects them."""
    graphs = []

    def lower(module, examples):
        graphs.append(module)
        return lambda arguments: module(*arguments)

    monkeypatch.setattr(inductor, "_SHARED", WeakValueDictionary())
    monkeypatch.setattr(compat, "lower", lower)
    return graphs


@pytest.fixture
def graphs(monkeypatch):
    return run_graphs_uncompiled(monkeypatch)


@pytest.fixture
def real_kernels(monkeypatch):
    monkeypatch.setattr(inductor, "_SHARED", WeakValueDictionary())
    monkeypatch.setitem(compat.OPTIONS, "cpp.vec_isa_ok", False)  # trying the instruction sets takes ten seconds


def fused(graphs):
    """The names of the operators that Inductor is shown."""
    names = (compat.operator_name(node.target) for graph in graphs for node in graph.graph.nodes)
    return {name.removeprefix("aten::") for name in names if name is not None}


def hidden(graphs):
    """The texts of the calls that run as fallbacks."""
    nodes = (node for graph in graphs for node in graph.graph.nodes)
    return "\n".join(node.args[0] for node in nodes if "pipecompile.fallback" in str(node.target))
