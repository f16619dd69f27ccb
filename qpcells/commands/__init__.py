"""The commands. Each parses, calls one function of `qpcells`, and prints."""
