"""Java serialization streams as inert data. Nothing that a stream names is ever run."""
