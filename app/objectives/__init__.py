"""Examples in, summed loss out."""
