"""Mesmer (Greenwald et al. 2022), through deepcell in an environment of its own."""
