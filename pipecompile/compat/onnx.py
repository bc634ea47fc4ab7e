"""What the ONNX export needs of PyTorch's private parts, beyond what capture does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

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
