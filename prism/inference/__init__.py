"""Asking a model: generating, reading a query, explaining and scoring."""
