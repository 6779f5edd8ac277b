"""Choosing a config: by records, by a cost model, or by measuring."""
