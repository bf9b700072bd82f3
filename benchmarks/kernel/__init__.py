"""Checks and timings of the fusion kernels. docs/performance.md has the commands and figures."""
