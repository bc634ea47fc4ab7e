"""Where tensors come from when the model does not hold their values: `weights=`, or the model's initializers."""
