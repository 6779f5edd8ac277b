"""The products that people run: cases, shapes files and recordings."""
