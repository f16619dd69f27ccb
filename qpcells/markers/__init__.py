"""Markers: their names, their thresholds, and the rules that turn them into classes."""
