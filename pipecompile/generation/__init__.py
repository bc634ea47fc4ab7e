"""Generation. The model's own `generate` runs in the script, and each of its calls of the model on the ranks.

decoder.py     one such call: the model takes a cache, and leaves it updated
  caches.py      the cache as inputs of a graph, with symbols for all that grows
  kept.py        its tensors, which stay on the ranks that computed them
borrowing.py   for `pipe.generate` on a model that is not in place
"""
