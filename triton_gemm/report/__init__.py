"""Racing against torch: the cases, the measuring, and the results as JSON and as text."""
