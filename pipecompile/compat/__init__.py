"""Every private name of torch and transformers that we use. When a new release breaks something, look here first."""
