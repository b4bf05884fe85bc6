"""The audit: what the trainer's own assigner and augmentation make of a data set's labels."""
