"""Typed options, derived values and the DeepSpeed config."""
