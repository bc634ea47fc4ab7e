"""A model that trains in place: its calls run on the ranks, and its tensors stand for the ranks' own.

model.py         puts the parts together, and follows the model's structure
handles.py       the tensors that take the place of parameters, buffers and gradients
conversion.py    how those become handles, and plain tensors again
operators.py     how an operator on those runs: on the ranks, or by fetching, computing and writing back
sources.py       what a handle and its views stand for
calls.py         runs a call of the model, when its first output or its backward pass is needed
call.py          what is known of one
wishes.py        what the processes want of it
buffers.py       the buffers that it has to see
autograd.py      its place in autograd's graph
room.py          the memory for what outlasts it
lazy.py          the tensors that such a call returns
surroundings.py  the state in which it was made
optimizers.py    any optimizer's step, moved to the ranks
companions.py    a second model on the same ranks
"""
