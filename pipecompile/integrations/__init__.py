"""Other libraries' trainers, on a model in place. Each library is imported only when its adapter is asked for."""
