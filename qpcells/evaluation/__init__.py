"""Matching and metrics, on arrays only."""
