"""Random numbers that the model's Python code uses: layer drop's decisions, and masks that NumPy makes.

They need no parameter, so the driver draws them before each call, as the model would, and the graph takes them as
inputs. One trace serves all outcomes:

    if torch.rand([]) >= p:        becomes   prologue: runs = torch.rand([]) >= p
        h = layer(h)                         graph:    h = where(runs, layer(h), h)

    follower.py       follows one call of the model, with these parts:
      torch_draws.py     sees Python read a random tensor
      python_draws.py    sees `random` and `numpy.random` called (`interception.py`, `drawing_calls.py`)
      writer.py          writes the prologue, answers the branches, and gives the model a `stand_in.py` for each number
      held_tensors.py    notes where the tensors' gradients go
    trials.py         runs the forward pass with other answers, to see the other side of each branch
    skips.py          compares those passes (`numbering.py`), and finds what a skipped layer hands on
    gates.py          makes the graph choose, forward and backward
    prologue.py       is the result, which the driver runs
"""
