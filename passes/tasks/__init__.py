"""Turn a plan's tasks into each rank's instructions, and prove that those cannot deadlock."""
