"""Fits a profile from a model's own answers, with no labels."""
