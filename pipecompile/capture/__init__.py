"""From the unmodified model and one batch to a joint graph, with the conditions under which it stays true."""
