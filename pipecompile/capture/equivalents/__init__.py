"""What is traced in place of other libraries' functions whose own kernels cannot be captured.

table.py          which functions are replaced, and when
trl.py            TRL's fused output head
bitsandbytes.py   the 4-bit linear layer
"""
