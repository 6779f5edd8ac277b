"""Builds binaries before a call needs them (docs/internals/compiling.md)."""
