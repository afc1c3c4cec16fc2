"""Loading, tuning methods and the kernels of the fast path."""
