"""Build a transformers model from its config, which the library offers only under a private name."""

from __future__ import annotations

from typing import Any

from torch import nn


def model_from_config(model_class: Any, config: Any) -> nn.Module:
    """Unlike the class's constructor, this gives the weights the config's dtype."""
    return model_class._from_config(config)
