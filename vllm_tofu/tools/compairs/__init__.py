"""Rebuilds the unpublished ComPairs benchmark from Amazon Berkeley Objects."""
