"""Data sets: reading them as they are, and turning them into batches."""
