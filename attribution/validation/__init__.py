"""Judging attribution by retraining."""
