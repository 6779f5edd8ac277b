"""Epilogues: the pointwise work on a product's accumulators before they are stored."""
