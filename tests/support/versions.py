"""What the installed transformers has, for the tests that also run with an older one."""

import torch
import transformers.integrations.moe  # noqa: F401  (it defines the fallback operators)
from transformers.models.llava.modeling_llava import LlavaCausalLMOutputWithPast

HAS_GROUPED_BACKWARD = hasattr(torch.ops.transformers, "grouped_mm_fallback_backward")
"""Without that operator the derivative of float32 experts reads their offsets, so the experts run eagerly."""
HAS_IMAGE_OUTPUTS = hasattr(LlavaCausalLMOutputWithPast, "image_outputs")
