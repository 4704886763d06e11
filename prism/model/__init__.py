"""The model as transformers sees it: its config, its output layer and its folder."""
