"""Fast, exact fine-tuning of language models with DeepSpeed ZeRO."""

__version__ = "0.3.0"
