"""The private names of TRL."""

CHOOSES_TRITON = "_use_triton"
"""In `trl.trainer.utils`, where the fused head asks it only whether to select the tokens that have a label."""
