"""Random numbers that the model's Python code uses: layer drop's decisions, and masks that NumPy makes.

They need no parameter, so the driver draws them before each call, as the model would, and the graph takes them as
inputs. One trace serves all outcomes:

    if torch.rand([]) >= p:        becomes   prologue: runs = torch.rand([]) >= p
        h = layer(h)                         graph:    h = where(runs, layer(h), h)

    follower.py       sees the draws during one pass through the model, and answers its branches
      interception.py    puts itself in the place of the functions of `random` and `numpy.random`
      drawing_calls.py   describes a call of such a function, or of the model's own function around it
      stand_in.py        is what the model gets from it
    trials.py         runs the forward pass with other answers, to see the other side of each branch
    skips.py          compares those passes (`numbering.py`), and finds what a skipped layer hands on
    gates.py          makes the graph choose, forward and backward
    prologue.py       is the result, which the driver runs
"""
