"""What a plan does and what it costs: `summary` has the facts, and `terminal` and `page` lay them out."""
