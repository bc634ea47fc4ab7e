"""From the compiler's data to what runs and what people read: Python source and GraphModules."""
