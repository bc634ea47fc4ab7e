"""Divide layers that are too large to balance into shards, which may run on different ranks."""
