"""`--lora RANK`: the model as PEFT would train it."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

_TASK_TYPES = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}
"""By the end of the class's name. PEFT trains a classifier's head in full."""


def with_lora(model: Any, rank: int, meta: bool) -> nn.Module:
    """Freeze the model, and give float32 adapters to its linear layers, except for a transformers model's head."""
    try:
        import peft
    except ImportError:
        raise ValueError("--lora needs PEFT, which is not installed; run `pip install peft`") from None
    if hasattr(model, "peft_config"):
        raise ValueError("the model has adapters already; leave --lora out")
    task = None
    for ending, task_type in _TASK_TYPES.items():
        if type(model).__name__.endswith(ending) and hasattr(model, "config"):
            task = task_type
    try:
        with torch.device("meta") if meta else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it for GPT-2's layers
            return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear", task_type=task))
    except ValueError as error:
        raise ValueError(
            f"PEFT cannot give adapters to {type(model).__name__} ({str(error).rstrip('.')}). "
            "Leave --lora out, and add them in a file.py:function."
        ) from None
