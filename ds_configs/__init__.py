"""DeepSpeed presets, selected by name with --ds_file."""
