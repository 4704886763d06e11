"""Fitting prototypes' weights to a task, and tracing the correction to text."""
