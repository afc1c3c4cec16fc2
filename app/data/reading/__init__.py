"""Paths to files, files to records, records to rows."""
