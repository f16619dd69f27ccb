"""The compact recipe: a dense network that gives centres, radial outlines and classes."""
