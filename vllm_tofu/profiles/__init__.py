"""Profiles: their format, which one an engine uses, and those that are shipped."""
