"""A file for each label format, and what they share."""
