"""Show a pass's graph before and after, as short text that a test can spell out."""

import itertools
import textwrap

import torch

from pipecompile.capture.batch import read_batch
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.codegen.text import call_arguments, literal
from pipecompile.ir.ctx import SOURCES
from pipecompile.ir.graph import Joint, body, ctx_key, ctx_op, info
from pipecompile.ir.operators import is_getitem, op_name
from pipecompile.passes import GRAPH_PASSES, run_passes

NOISE = ("layout", "pin_memory", "device")


def captured(model, *inputs, device="cpu", training=True, autocast=None):
    """The joint graph before any pass."""
    batch = read_batch(model, inputs, {})
    with torch.autocast(device, autocast, enabled=autocast is not None):
        model_and_loss = ModelAndLoss(model, None, torch.device(device))
        return capture(model_and_loss, batch, training, lambda kind, name: batch.tensors[name]).joint


def graph_before(graph_pass, model, *inputs, **options):
    """The joint graph as `graph_pass` gets it. For a pass that is not in GRAPH_PASSES, that is after all of those."""
    count = GRAPH_PASSES.index(graph_pass) if graph_pass in GRAPH_PASSES else None
    return run_passes(GRAPH_PASSES[:count], captured(model, *inputs, **options))


def printed(ir, phases=None):
    """A line for each node of a joint graph or a stage, or for those of some phases, such as "B W".

    A value that is read once is written where it is read. The others are numbered, and sources go by their keys.
    """
    wanted = None if phases is None else phases.split()
    graphs = {None: ir.graph} if isinstance(ir, Joint) else ir.graphs
    lines = []
    for phase, graph in graphs.items():
        texts, numbers = {}, itertools.count()
        for node in body(graph):
            line = texts[node] = _call(node, texts)
            if _is_inlined(node, line):
                continue
            if node.users:
                texts[node] = f"v{next(numbers)}"
                line = f"{texts[node]} = {line}"
            name = (phase or info(node).phase).name
            if wanted is None or name in wanted:
                lines.append(f"{name}: {line}")
    return "\n".join(lines)


def assert_printed(ir, expected, phases=None):
    actual = printed(ir, phases)
    assert actual == textwrap.dedent(expected).strip(), f"the graph is:\n{actual}"


def assert_rewrites(a_pass, ir, before, after, phases=None):
    """Run the pass with the verifier behind it, and return its result."""
    assert_printed(ir, before, phases)
    result = run_passes([a_pass], ir)
    assert_printed(result, after, phases)
    return result


def _call(node, texts):
    arguments = [literal(argument, texts.get) for argument in call_arguments(node)]
    if is_getitem(node):
        return f"{arguments[0]}[{arguments[1]}]"
    if ctx_op(node) and node.args[1:] and isinstance(ctx_key(node), str):
        arguments[0] = ctx_key(node)
    arguments += [f"{name}={literal(value, texts.get)}" for name, value in node.kwargs.items() if name not in NOISE]
    return f"{op_name(node).removeprefix('ctx.')}({', '.join(arguments)})".replace("torch.", "")


def _is_inlined(node, text):
    if ctx_op(node) in SOURCES:
        return True
    if len(node.users) != 1 or len(text) > 44:
        return False
    (reader,) = node.users
    return info(reader).phase is info(node).phase and reader.args.count(node) <= 1


class Function(torch.nn.Module):
    """A model that is `function(self, *inputs)`, with a parameter of each given shape."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape)))

    def forward(self, x, y=None):
        return self.function(self, x) if y is None else self.function(self, x, y)
