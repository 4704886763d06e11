"""The index and the start of a job as the corpus grows."""
