"""How each command shows its result."""
