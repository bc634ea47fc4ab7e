"""What graphs call besides aten: our own operators, and modules that run eagerly."""
