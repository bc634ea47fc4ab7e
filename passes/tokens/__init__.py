"""Turn the graph of a padded batch into a graph of its tokens. docs/tokens.md explains what that saves.

extents.py      which dimensions of a value hold the rows and the positions
attention.py    PyTorch's attention kernels, and our operator that replaces them
token_axis.py   the proof: which nodes treat each token by itself
support.py      at which tokens a value can be nonzero, and so which tokens count
moves.py        gathering tokens from the padded batch, and putting them back
flatten.py      the pass, which writes the token graph
slices.py       the pass that lets a document go on in the next micro-batch
"""
