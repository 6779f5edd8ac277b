"""Benchmarks against torch: measuring, saving the results, and rendering them."""
