"""A label and a category for every prototype."""
