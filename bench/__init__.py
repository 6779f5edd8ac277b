"""The project's own record of its speed. Run `python -m bench.run` from the checkout."""
