"""The one reader behind every `data` argument: files, folders, data sets and Python iterables."""
