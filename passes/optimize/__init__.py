"""Make the graph faster or smaller in memory, wherever it will be cut."""
