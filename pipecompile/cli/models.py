"""Build the model that the command names. A mistake raises ValueError."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipecompile.api import compile
from pipecompile.capture.batch import NO_TARGET, read_batch
from pipecompile.cli.configs import model_of_config, warn_of_length
from pipecompile.cli.lora import with_lora
from pipecompile.export.guessing.resizing import resized
from pipecompile.ir.sizes import ROWS, length_symbol


def compile_arguments(
    name: str, rows: int | None, length: int | None, dtype: torch.dtype | None, lora: int | None, meta: bool
) -> dict[str, Any]:
    """The keywords for `compile`: the model, and whatever else its function returns."""
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"name the function that builds the model too, as in {name}:make_model")
    build = _function(Path(file).expanduser(), function) if file.endswith(".py") else None
    with torch.device("meta") if meta else nullcontext():
        given = {"model": model_of_config(name)} if build is None else _called(build, name, meta)
    if build is None and length is not None:
        warn_of_length(given["model"].config, length)
    if dtype is not None:
        for parameter in given["model"].parameters():  # as from_pretrained, which leaves rotary tables as they are
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
    if given.get("example_inputs") is not None:
        given |= _example(given, rows, length, dtype)
    if lora is not None:
        given["model"] = with_lora(given["model"], lora, meta)
    return given


def _function(file: Path, name: str) -> Any:
    """The file is imported as a script would import it, so a `__main__` block does not run."""
    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))
    sys.modules.setdefault(file.stem, module)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {file} raised {_failure(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if callable(value) and value.__module__ == module.__name__]
        raise ValueError(f"{file} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return function


def _called(build: Any, name: str, meta: bool) -> dict[str, Any]:
    try:
        result = build()
    except Exception as error:
        hint = " It is called with no arguments, on the meta device; for real tensors pass --no-meta." if meta else ""
        raise ValueError(f"{name} raised {_failure(error)}{hint}") from None
    if isinstance(result, tuple) and len(result) == 2:
        result = {"model": result[0], "example_inputs": result[1]}
    given = dict(result) if isinstance(result, Mapping) else {"model": result}
    if (
        not isinstance(given.get("model"), nn.Module)
        or not given.keys() <= inspect.signature(compile).parameters.keys()
    ):
        raise ValueError(
            f"{name} must return a torch.nn.Module, (model, inputs), or a dictionary of arguments for "
            f"pipecompile.compile; it returned a {type(result).__name__}"
        )
    return given


def _example(
    given: Mapping[str, Any], rows: int | None, length: int | None, dtype: torch.dtype | None
) -> dict[str, Any]:
    """The function's own batch with the size and the dtype that were asked for, and with values if it has none."""

    def usable(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    inputs, target = given["example_inputs"], given.get("example_target")
    if isinstance(inputs, Mapping):
        args: tuple[Any, ...] = ()
    else:
        args = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    batch = read_batch(
        given["model"], args, {} if args else inputs, NO_TARGET if target is None else target, given.get("batch_axes")
    )
    if length is not None and length_symbol(0) not in batch.sizes:
        raise ValueError("the inputs have no length to set; leave --length out")
    sizes = {symbol: size for symbol, size in {ROWS: rows, length_symbol(0): length}.items() if size}
    tensors = (resized(batch, sizes) if sizes else batch).tensors
    args, kwargs, target = batch.structure.fill(list(map(usable, tensors.values())))
    return {"example_inputs": args or kwargs, "example_target": target if batch.has_target else None}


def _failure(error: BaseException) -> str:
    """Describe an error, with the innermost line that is not a library's."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "-packages" not in frame.filename and not frame.filename.startswith("<")]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
