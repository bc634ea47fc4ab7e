"""A worker knows only PyTorch's own operators. It learns the others that a program calls from where they came."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from pipecompile.compat.dispatcher import registration
from pipecompile.errors import PipeCompileError


@dataclass(frozen=True)
class ForeignOperator:
    """An operator from outside PyTorch, with the ways in which another process might register it."""

    name: str
    """As in "torchvision::nms"."""
    modules: tuple[str, ...]
    """Importing these may register it, and so may loading the `libraries`."""
    libraries: tuple[str, ...]
    schema: str
    kernel: Callable[..., Any] | None
    """Its Python function, if no import would define the operator."""

    @classmethod
    def of(cls, operator: Any) -> ForeignOperator:
        found = registration(operator)
        function = found.function
        if function is not None and function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
            modules, kernel = [function.__module__], None
        else:
            modules = _modules_of(found.files)
            if operator.namespace in sys.modules:
                modules.append(operator.namespace)
            kernel = None if found.has_several_kernels else function
        importable = tuple(module for module in modules if module != "__main__")
        return cls(found.name, importable, tuple(torch.ops.loaded_libraries), found.signature, kernel)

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


def _modules_of(files: Container[str]) -> list[str]:
    """The names of the imported modules that were loaded from these files."""
    imported = list(sys.modules.items())
    return [name for name, module in imported if getattr(module, "__dict__", {}).get("__file__") in files]
