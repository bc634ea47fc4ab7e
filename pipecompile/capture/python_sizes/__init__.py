"""What happens where a symbolic size meets the model's Python, which was written for an `int`.

as_numbers.py   a size answers as the number that it stands for, and the trace learns what it gave away
source.py       what the model's source says about the line that is running
patching.py     stand-ins for builtins, and whose call a method is answering
"""
