"""DeepSpeed set-up, the training step and what a run writes."""
