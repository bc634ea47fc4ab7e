"""The config of a transformers model: building a model from it, and what saving the model does to it."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

REWRITTEN_BY_SAVING = ("architectures", "dtype")
"""`save_pretrained` assigns a new list of names, and the dtype's name."""


def is_config(value: Any) -> bool:
    configs = sys.modules.get("transformers.configuration_utils")
    return configs is not None and isinstance(value, configs.PreTrainedConfig)


def rewritten_value(config: Any, name: str) -> dict[str, str]:
    """One of `REWRITTEN_BY_SAVING`, in a form that saving leaves as it is."""
    return {name: str(vars(config).get(name)).removeprefix("torch.")}


def model_from_config(model_class: Any, config: Any) -> nn.Module:
    """Unlike the class's constructor, this gives the weights the config's dtype."""
    return model_class._from_config(config)
