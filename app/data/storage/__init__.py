"""Where examples are kept: the token cache and tar shards."""
