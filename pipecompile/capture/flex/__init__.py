"""Trace `flex_attention` as ordinary operators, so that it can be split, cut and exported like any other layer.

attention.py   the call itself: fused attention under a mask, or the scores spelled out for a `score_mod`
mods.py        a `mask_mod` or a `score_mod`, applied to all elements at once
blocks.py      the lists of blocks in a `BlockMask`, which only the compiled kernel obeys
scores.py      the scores are computed again in the backward pass, not held
"""
