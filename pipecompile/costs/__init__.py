"""What operators cost: sympy formulas, corrected by timing on the target device, and summed per unit."""
