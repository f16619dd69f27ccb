"""Networks, the model file and the shipped weights."""
