"""QuPath projects: reading them, changing them safely, and exchange formats."""
