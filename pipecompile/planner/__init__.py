"""From a table of layer costs to a Plan. Numbers only: nothing here knows of graphs or tensors."""

from pipecompile.planner.cuts import balanced_stages
from pipecompile.planner.planning import best_plan, default_microbatches, forward_plan
from pipecompile.planner.schedules import SCHEDULES

__all__ = ["SCHEDULES", "balanced_stages", "best_plan", "default_microbatches", "forward_plan"]
