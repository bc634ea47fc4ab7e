"""Turn a model and a batch into programs for the ranks. `compiler.py` shows the whole order."""
