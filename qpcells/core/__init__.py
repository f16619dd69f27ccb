"""The plain data that all parts exchange."""
