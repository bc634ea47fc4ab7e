"""What a launcher has said about this process in its environment."""

import os


def launched_ranks() -> int | None:
    """How many processes torchrun, or a launcher like it, has started. None under plain `python`."""
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in needed) else None
