"""Save a run and resume it, on any number of ranks; and export its weights as safetensors."""
