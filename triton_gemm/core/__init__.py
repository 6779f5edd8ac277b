"""A product as plain values: its description, its rules, and its float64 reference."""
