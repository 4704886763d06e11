"""The index as it is built and stored."""
