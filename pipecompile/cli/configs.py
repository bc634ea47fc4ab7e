"""Build a transformers model from its config alone. No code from the hub is run. A mistake raises ValueError."""

from __future__ import annotations

import json
import os
import reprlib
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from pipecompile.cli.config_checks import blame, check_agreement, check_sizes, warn_of_mistyped_keys
from pipecompile.compat.model_config import model_from_config
from pipecompile.errors import warn
from pipecompile.utils.data_files import read_json
from pipecompile.utils.schemas import suggestion

MAX_FILE_BYTES = 2**24
MAX_MODULES = 50_000
MAX_PARAMETERS = 2 * 10**13

_TASKS = ("_FOR_SEQ_TO_SEQ_CAUSAL_LM", "_FOR_MASKED_LM", "_FOR_CAUSAL_LM", "_FOR_IMAGE_CLASSIFICATION", "")
"""For a config that names no class: the first of these that its kind of model has."""
_WAY_OUT = "build it in a file.py:function"


class _Refusal(ValueError):
    """Its message already names the cause."""


def model_of_config(name: str) -> nn.Module:
    """`name` is a hub name, a folder or its config.json."""
    path = Path(os.path.expanduser(name))
    is_path = os.path.exists(path)
    if not is_path and (name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1):
        raise ValueError(f"there is no file or folder {name}")
    if is_path and path.is_dir():
        path /= "config.json"
        if not path.is_file():
            raise ValueError(f"{name} has no config.json; name the folder that save_pretrained() wrote")
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise ValueError(f"to build {name}, install transformers; or name a file.py:function") from None
    try:
        return _checked_model(read_json(path, MAX_FILE_BYTES) if is_path else _from_hub(name))
    except ValueError as error:
        raise ValueError(f"cannot use the config of {name}: {error}") from None


def warn_of_length(config: Any, length: int) -> None:
    """Tracing reads no table, so it does not notice a position that the model has no embedding for."""
    text = config.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < length and not hasattr(text, "rope_parameters"):
        warn(f"--length {length} is more than the config's {positions} positions, so the model may not run on it.")


def _from_hub(name: str) -> dict[str, Any]:
    import transformers

    try:
        return transformers.PreTrainedConfig.get_config_dict(name)[0] or {}
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(f"{cause}. MODEL is a hub name, a folder or its config.json, or file.py:function.") from None


def _checked_model(document: dict[str, Any]) -> nn.Module:
    config_class = _config_class(document)
    check_sizes(document, config_class.attribute_map)
    warn_of_mistyped_keys(document, config_class)
    try:
        model = _model(document)
    except _Refusal:
        raise
    except Exception as error:
        raise ValueError(_explained(error, document)) from None
    _check_parameters(model)
    check_agreement(model.config, any(parameter.numel() == 0 for parameter in model.parameters()))

    built = type(model).__name__
    if document.get("architectures") and built not in document["architectures"]:
        warn(f"transformers has none of the config's architectures, {document['architectures']}; this is a {built}.")
    if document.get("quantization_config"):
        warn(f"quantization_config is ignored, so the weights count in full. For a quantized model, {_WAY_OUT}.")
    return model


def _check_parameters(model: nn.Module) -> None:
    total = sum(parameter.numel() for parameter in model.parameters())
    if total > MAX_PARAMETERS:
        name, largest = max(model.named_parameters(), key=lambda item: item[1].numel())
        raise ValueError(
            f"its sizes make {total:.1e} parameters, and the limit is {MAX_PARAMETERS:.0e}; "
            f"{name} has the shape {list(largest.shape)}"
        )


def _config_class(document: dict[str, Any]) -> Any:
    import transformers

    kind = document.get("model_type", "timm_wrapper" if "pretrained_cfg" in document else None)
    if not isinstance(kind, str):
        raise ValueError('it needs a model_type, such as "model_type": "llama"')
    if kind in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[kind]
    hint = suggestion(kind, transformers.CONFIG_MAPPING.keys(), otherwise=f"upgrade it, or {_WAY_OUT}")
    if "auto_map" in document:
        hint = f"the model has code of its own, which this command does not run, so {_WAY_OUT}"
    raise ValueError(f"its model_type {reprlib.repr(kind)} is not in transformers {transformers.__version__}; {hint}")


def _model(document: dict[str, Any]) -> nn.Module:
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # only this route takes all that AutoConfig does to a file
        Path(folder, "config.json").write_text(json.dumps(document), encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.dtype = config.dtype or config.get_text_config(decoder=True).dtype
    classes = [getattr(transformers, kind) for kind in config.architectures or () if hasattr(transformers, kind)]
    usual = [getattr(transformers, f"MODEL{task}_MAPPING") for task in _TASKS]
    classes += [table[type(config)] for table in usual if type(config) in table]
    if not classes:
        raise _Refusal(f"transformers has no model for a {type(config).__name__}; {_WAY_OUT}")
    with _limited_modules():
        return model_from_config(classes[0], config).train()


def _explained(error: Exception, document: dict[str, Any]) -> str:
    import transformers

    def fails_alike(smaller: dict[str, Any]) -> bool:
        try:
            _model(smaller)
        except Exception as other:
            return str(other) == str(error)
        return False

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            fields = blame(document, fails_alike)
    finally:
        transformers.logging.set_verbosity(verbosity)
    cause = error.__cause__ or error  # a field's validator wraps its own error
    outcome = f"transformers raises {type(cause).__name__}: {' '.join(str(cause).split()):.300}"
    return f"{' and '.join(fields)}, for which {outcome}" if fields else outcome


@contextmanager
def _limited_modules() -> Iterator[None]:
    """Counts that are each within their limit may multiply, and a count's name may be one that we do not know."""
    counter = count(1)

    def counted(parent: nn.Module, name: str, module: nn.Module) -> None:
        if next(counter) > MAX_MODULES:
            raise _Refusal(f"its layers and experts make more than {MAX_MODULES:,} modules, which is the limit")

    with register_module_module_registration_hook(counted):
        yield
