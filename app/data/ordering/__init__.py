"""The order of examples: shuffling, mixing and batching, as pure functions."""
