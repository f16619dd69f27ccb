"""The reader study: its store, its server and its analysis."""
