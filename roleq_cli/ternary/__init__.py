"""Arrays: roles, the exact fit, packing, the ternary matrix and its bits."""
