"""Files to rows to examples to steps to packs."""
