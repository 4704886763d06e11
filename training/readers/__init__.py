"""The one reader behind every `--data`: files, folders, data sets and Python iterables."""
