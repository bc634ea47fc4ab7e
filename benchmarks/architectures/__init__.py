"""Train every architecture of transformers, shrunk, and compare it with eager. See docs/architectures.md."""
