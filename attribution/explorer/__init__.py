"""A local page for tracing tokens, reading cards and trying edits."""
