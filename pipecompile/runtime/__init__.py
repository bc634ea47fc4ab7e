"""What runs a Program. It imports `ir` and none of the compiler."""
