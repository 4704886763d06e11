"""Controllers and suppression on a converted model, each beside its controls."""
