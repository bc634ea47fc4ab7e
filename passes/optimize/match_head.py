"""Recognize an output head with its cross-entropy, and prove that the backward pass holds exactly their derivative."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from pipecompile.ir.graph import Phase, info, operands, tensor_type
from pipecompile.ir.operators import arguments, cast_source, op_name
from pipecompile.ops.head import ADD_BIAS, LogitStep
from pipecompile.ops.logit_statistics import LOGIT_STATISTICS
from pipecompile.ops.operators import MIXED_ADDMM
from pipecompile.passes.analysis.axis_rules import named_dims
from pipecompile.passes.canonicalize.count_labels import NONE
from pipecompile.passes.shard.cross_entropy import CrossEntropy, match_cross_entropy

aten = torch.ops.aten
_BY_NUMBER = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_GRADIENT_OF = {"nll_loss_forward": "nll_loss_backward", "gather": "scatter_add"}


@dataclass
class Head:
    """loss = pick(log_softmax(steps(hidden @ weight.T + bias))), where reshapes and slices may rearrange the tokens."""

    loss: CrossEntropy
    product: Node
    path: list[Node]
    """From the product to the softmax, without either."""
    steps: list[LogitStep]
    bias: Node | None
    statistics: Node | None = None
    # The readers of the logits' gradient.
    hidden_gradient: Node | None = None
    weight_gradient: Node | None = None
    bias_gradient: Node | None = None
    is_gradient_transposed: bool = False
    """Whether `weight_gradient` adds into [width, classes]."""
    backward_path: list[Node] = field(default_factory=list)
    """From the softmax's derivative, with it, to the gradient of the product."""

    @property
    def hidden(self) -> Node:
        return _factors(self.product)[0]

    @property
    def transposed_weight(self) -> Node:
        return _factors(self.product)[1]

    @property
    def pick(self) -> Node:
        return self.loss.picks[0]

    @property
    def results(self) -> list[Node]:
        """The values that the rest of the forward pass reads: the picked ones, and then the statistics."""
        is_gather = op_name(self.pick) == "gather"
        picked = [self.pick] if is_gather else [part for part in self.pick.users if part.args[1] == 0]
        return picked if self.statistics is None else [*picked, self.statistics]

    @property
    def slices(self) -> list[Node]:
        return [node for node in self.path if op_name(node) == "slice"]


def match_head(softmax: Node) -> Head | None:
    """None unless every reader of the logits and of their gradient is understood."""
    loss = match_cross_entropy(softmax)
    if loss is None or not _is_plain(loss) or (head := _match_forward(loss)) is None:
        return None
    if loss.backward is not None and not (_match_backward(head, loss.backward) and _match_gradients(head)):
        return None
    return head if _is_private(head) else None


def labels_of(node: Node) -> Node:
    """Of a pick or its derivative."""
    given = arguments(node)
    return given.get("target") or given["index"]


def _is_plain(loss: CrossEntropy) -> bool:
    """One label for each token, without class weights or smoothing, and with the classes innermost."""
    result = tensor_type(loss.softmax)
    if len(loss.picks) != 1 or loss.sums or loss.dim != len(result.shape) - 1 or not result.shape[-1].is_Integer:
        return False
    pick = loss.picks[0]
    given = arguments(pick)
    if op_name(pick) not in _GRADIENT_OF or given.get("weight"):
        return False
    if given.get("reduction") == NONE:  # then the second result is a placeholder for the derivative
        readers = [reader for part in pick.users if part.args[1] == 1 for reader in part.users]
        if any(reader not in loss.pick_gradients or arguments(reader)["reduction"] != NONE for reader in readers):
            return False
    if tensor_type(labels_of(pick)).dtype is not torch.long or not _only_widens(given["self"], loss.softmax):
        return False
    if loss.backward is None:
        return True
    if (
        len(loss.pick_gradients) != 1
        or loss.sum_gradients
        or op_name(loss.pick_gradients[0]) != _GRADIENT_OF[op_name(pick)]
    ):
        return False
    gradient = loss.pick_gradients[0]
    has_same_labels = labels_of(gradient) is labels_of(pick)
    has_same_options = all(arguments(gradient).get(name) == given.get(name) for name in ("weight", "ignore_index"))
    return has_same_labels and has_same_options and _only_widens(operands(loss.backward)[0], gradient, result.dtype)


def _only_widens(node: Node, source: Node, least: torch.dtype | None = None) -> bool:
    """Whether only reshapes and casts lie between two values, and none rounds to less than the softmax's dtype."""
    least = least or tensor_type(source).dtype
    while node is not source:
        dtype = tensor_type(node).dtype
        if op_name(node) not in ("reshape", "_to_copy") or torch.promote_types(dtype, least) is not dtype:
            return False
        node = operands(node)[0]
    return True


def _match_forward(loss: CrossEntropy) -> Head | None:
    node, path = operands(loss.softmax)[0], list[Node]()
    while node.target not in (aten.mm.default, aten.addmm.default):
        if not (_rearranges(node, "slice") or _step(node)) or info(node).phase is not Phase.F:
            return None
        path.insert(0, node)
        node = operands(node)[0]
    steps = [step for step in map(_step, path) if step is not None]
    given = arguments(node)
    biases = [operands(addition)[1] for addition in path if _step(addition) == ADD_BIAS]
    biases += [given["self"]] if op_name(node) == "addmm" else []
    product = tensor_type(node)
    if len(biases) > 1 or ADD_BIAS in steps[1:] or (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
        return None
    if any((tensor_type(bias).shape, tensor_type(bias).dtype) != (product.shape[1:], product.dtype) for bias in biases):
        return None
    if info(node).phase is not Phase.F or product.shape[1] != tensor_type(loss.softmax).shape[-1]:
        return None
    logits = operands(loss.softmax)[0]
    if arguments(loss.softmax)["half_to_float"]:
        steps.append(LogitStep("to", tensor_type(loss.softmax).dtype))
    head = Head(loss, node, path, steps, biases[0] if biases else None)
    for user in logits.users:
        is_of_all = user.target is LOGIT_STATISTICS and user.args[1:] == (0, None)
        if is_of_all and user > head.pick and tensor_type(logits).dtype is tensor_type(loss.softmax).dtype:
            head.statistics = user
    return head


def _rearranges(node: Node, slicing: str) -> bool:
    """Whether it leaves each token's logits as they are. `slicing` is "slice" or its derivative."""
    if op_name(node) not in ("reshape", "clone", slicing):
        return False
    before, after = tensor_type(operands(node)[0]).shape, tensor_type(node).shape
    is_of_classes = op_name(node) == slicing and arguments(node)["dim"] % len(after) == len(after) - 1
    return before[-1:] == after[-1:] and not is_of_classes


def _step(node: Node) -> LogitStep | None:
    if (source := cast_source(node)) is not None:
        return (
            LogitStep("to", tensor_type(node).dtype) if tensor_type(source).dtype != tensor_type(node).dtype else None
        )
    if node.kwargs or not operands(node) or node.args[0] is not operands(node)[0]:
        return None
    if node.target in _BY_NUMBER and type(number := node.args[1]) in (int, float):
        return LogitStep(op_name(node), float(str(number)))
    if node.target is aten.add.Tensor and len(node.args) == len(operands(node)) == 2:
        return ADD_BIAS if tensor_type(operands(node)[0]).shape == tensor_type(node).shape else None
    return LogitStep("tanh") if node.target is aten.tanh.default else None


def _match_backward(head: Head, node: Node) -> bool:
    """Follow the logits' gradient for as long as it stays one, and compare that path with the forward one."""
    head.backward_path, steps, slices = [node], [], []
    while found := [user for user in node.users if _goes_on(user, node)]:
        node = found[0]
        head.backward_path.append(node)
        if op_name(node) == "slice_backward":
            slices.append(_extent(node, node))
        elif op_name(node) == "tanh_backward":
            steps.append(LogitStep("tanh", node.args[1]))
        elif (step := _step(node)) is not None:
            steps.append(step)
    product, gradient = tensor_type(head.product), tensor_type(node)
    return (
        steps == list(_derivative_steps(head))
        and slices == [_extent(forward, operands(forward)[0]) for forward in reversed(head.slices)]
        and (gradient.shape, gradient.dtype) == (product.shape, product.dtype)
        and tensor_type(head.backward_path[0]).dtype is tensor_type(operands(head.loss.softmax)[0]).dtype
    )


def _goes_on(user: Node, gradient: Node) -> bool:
    is_known = _rearranges(user, "slice_backward") or op_name(user) == "tanh_backward" or _step(user) is not None
    return is_known and user.args[0] is gradient


def _derivative_steps(head: Head) -> Iterator[LogitStep]:
    for node in reversed(head.path):
        step = _step(node)
        if step is None or step == ADD_BIAS:
            continue
        if step.name == "to":
            yield LogitStep("to", tensor_type(operands(node)[0]).dtype)
        else:
            yield LogitStep("tanh", node) if step.name == "tanh" else step


def _extent(slicing: Node, whole: Node) -> tuple[Any, ...]:
    given, shape = arguments(slicing), tensor_type(whole).shape
    return shape, given["dim"] % len(shape), given["start"] or 0, given["end"], given["step"]


def _match_gradients(head: Head) -> bool:
    """Find those of the hidden state, the weight and the bias. `_is_private` rejects any other reader."""
    gradient = head.backward_path[-1]
    of_logits, hidden, weight = (gradient, False), _matrix(head.hidden), _transpose(_matrix(head.transposed_weight))
    for reader in _readers(gradient):
        if reader.target is aten.mm.default and list(map(_matrix, _factors(reader))) == [of_logits, weight]:
            head.hidden_gradient = reader
        elif reader.target in (aten.addmm_.default, MIXED_ADDMM) and len(reader.args) == 3 and not reader.kwargs:
            factors = list(map(_matrix, _factors(reader)))
            if factors in ([_transpose(of_logits), hidden], [_transpose(hidden), of_logits]):
                head.weight_gradient, head.is_gradient_transposed = reader, factors[1] == of_logits
    for node in reversed(head.backward_path):
        for user in node.users:
            if head.bias and op_name(user) == "sum" and arguments(user)["dtype"] is None:
                rank = len(tensor_type(node).shape)
                if named_dims(arguments(user), rank) == list(range(rank - 1)):
                    head.bias_gradient = user
        if not _rearranges(node, "slice_backward"):
            break
    return any((head.hidden_gradient, head.weight_gradient, head.bias_gradient))


def _is_private(head: Head) -> bool:
    """Whether nothing else reads a value that has an entry for each token and class."""
    loss = head.loss
    ends = {head.pick, head.statistics, head.hidden_gradient, head.weight_gradient, head.bias_gradient}
    inner = {head.product, *head.path, loss.softmax, *head.backward_path, *loss.pick_gradients}
    chains = [(arguments(head.pick)["self"], loss.softmax)]
    if loss.backward is not None:
        chains.append((operands(loss.backward)[0], loss.pick_gradients[0]))
    for node, source in chains:
        while node is not source:
            inner.add(node)
            node = operands(node)[0]
    return all(reader in inner or reader in ends for node in inner for reader in _readers(node))


def _readers(value: Node) -> list[Node]:
    """Directly or through transposes."""
    return [reader for user in value.users for reader in (_readers(user) if op_name(user) == "t" else [user])]


def _factors(product: Node) -> list[Node]:
    return [factor for factor in product.args if isinstance(factor, Node)][-2:]


def _matrix(node: Node) -> tuple[Node, bool]:
    """The value that a matrix is, or is the transpose of, and whether the latter."""
    return _transpose(_matrix(operands(node)[0])) if op_name(node) == "t" else (node, False)


def _transpose(matrix: tuple[Node, bool]) -> tuple[Node, bool]:
    return matrix[0], not matrix[1]
