"""Finding edits: controllers from a task, and suppressions from a behaviour."""
