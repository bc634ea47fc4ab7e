"""Turn the graph of the whole batch into the graph of one micro-batch."""
