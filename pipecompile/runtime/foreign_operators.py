"""A worker knows only PyTorch's own operators. It learns the others that a program calls from where they came."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from pipecompile.errors import PipeCompileError


@dataclass(frozen=True)
class ForeignOperator:
    name: str
    """As in "torchvision::nms"."""
    modules: tuple[str, ...]
    """Importing these may register it, and so may loading the `libraries`."""
    libraries: tuple[str, ...]
    schema: str
    kernel: Callable[..., Any] | None
    """Of one that no import would define."""

    @classmethod
    def of(cls, operator: Any) -> ForeignOperator:
        name, definition = operator._schema.name, OPDEFS.get(operator._schema.name)
        files = set(re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(operator.name())))
        modules = [
            key for key, module in list(sys.modules.items()) if getattr(module, "__dict__", {}).get("__file__") in files
        ]
        modules += [operator.namespace] * (operator.namespace in sys.modules)
        kernel: Any = definition and definition._init_fn
        if kernel is not None and kernel.__module__ != "__main__" and "<locals>" not in kernel.__qualname__:
            modules, kernel = [kernel.__module__], None
        elif definition is not None and len(definition._backend_fns) > 1:
            kernel = None
        importable = tuple(module for module in modules if module != "__main__")
        schema = "(" + str(operator._schema).partition("(")[2]
        return cls(name, importable, tuple(torch.ops.loaded_libraries), schema, kernel)

    def register(self) -> None:
        for module in self.modules:
            if not self._is_known():
                importlib.import_module(module)
        for library in self.libraries:
            if not self._is_known():
                with suppress(OSError):
                    torch.ops.load_library(library)
        if not self._is_known() and self.kernel is not None:
            torch.library.define(self.name, self.schema)
            torch.library.impl(self.name, "default", self.kernel)
        if not self._is_known():
            raise PipeCompileError(
                f"the workers cannot find the operator {self.name}. Define it with torch.library.custom_op, or in a "
                "module that they can import; or launch with torchrun."
            )

    def _is_known(self) -> bool:
        namespace, _, name = self.name.partition("::")
        return hasattr(getattr(torch.ops, namespace), name)
