"""Pixels in QuPath's coordinates: readers, resampling and tissue."""
