"""What the ONNX export needs of PyTorch's private parts, beyond what capture does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

SCOPES_KEY = "pkg.torch.onnx.name_scopes"
"""Under this key the exporter notes, on each ONNX node, the submodules that were being called."""


@contextmanager
def exporting() -> Iterator[None]:
    """Make `torch.compiler.is_exporting()` true, so that libraries take the paths that they keep for exporters."""
    was_exporting, torch.compiler._is_exporting_flag = torch.compiler._is_exporting_flag, True
    try:
        yield
    finally:
        torch.compiler._is_exporting_flag = was_exporting


@contextmanager
def keeping_numbers() -> Iterator[None]:
    """Stop the exporter from taking one of the model's numbers for another.

    Its optimizer drops `x + 1e-8` and `x * 1.00001` as if they did nothing, and its table of constants has one entry
    for 0.0 and -0.0.
    """
    # These take seconds to import, and capture does not need them.
    from onnxscript import rewriter
    from onnxscript.rewriter.rules.common import _no_op
    from torch.onnx._internal.exporter import _building

    inexact = set(_no_op.rules) - {_no_op.dropout_zero_rule, _no_op.dropout_inference_rule}
    rules, original = rewriter._DEFAULT_REWRITE_RULES, _building._get_or_create_constant

    def constant(constant_farm: Any, arg: Any, *args: Any, **kwargs: Any) -> Any:
        return original({} if isinstance(arg, float) and arg == 0 else constant_farm, arg, *args, **kwargs)

    rewriter._DEFAULT_REWRITE_RULES = tuple(rule for rule in rules if rule not in inexact)
    _building._get_or_create_constant = constant
    try:
        yield
    finally:
        rewriter._DEFAULT_REWRITE_RULES, _building._get_or_create_constant = rules, original
