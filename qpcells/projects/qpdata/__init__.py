"""QuPath's data files, on top of the Java stream."""
