"""Bring the captured graph into the few forms that later passes expect."""
