"""Quantised weights: the tensor, its products, and making one from a weight or a checkpoint."""
