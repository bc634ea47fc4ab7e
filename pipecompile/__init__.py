"""A pipeline-parallel compiler for unmodified PyTorch models.

    pipe = pipecompile.compile(model, gpus=4)
    loss = pipe.step(**batch)

Only the names that this file exports are public.
"""

from pipecompile.api import compile, plan_layers
from pipecompile.errors import CaptureError, CheckpointError, PipeCompileError, PipeCompileWarning, PlanError, RankError
from pipecompile.integrations.lightning import LightningStrategy
from pipecompile.integrations.pipelined import pipelined
from pipecompile.ir.costs import Hardware, LayerCost
from pipecompile.ir.plan import Plan
from pipecompile.pipeline import Pipeline

__all__ = [
    "CaptureError",
    "CheckpointError",
    "Hardware",
    "LayerCost",
    "LightningStrategy",
    "PipeCompileError",
    "PipeCompileWarning",
    "Pipeline",
    "Plan",
    "PlanError",
    "RankError",
    "compile",
    "pipelined",
    "plan_layers",
]
