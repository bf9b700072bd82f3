"""Measuring what fusion does to a model: questions, scoring, calibration and experiments."""
