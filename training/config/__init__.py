"""A job's settings: their keys, their files, and defaults that follow from the model and data."""
