"""The ways to score training tokens for a question."""
