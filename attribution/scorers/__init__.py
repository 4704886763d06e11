"""The ways to score training tokens for a query."""
