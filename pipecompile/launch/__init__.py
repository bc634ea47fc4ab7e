"""Start the ranks, as workers or under torchrun, send them commands, and notice when one fails."""
