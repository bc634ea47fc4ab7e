"""Hold simulated iterations against training runs that others have measured."""
