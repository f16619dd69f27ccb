"""Giving pixels another look: virtual H&E, normalisation, and blending of translated tiles."""
