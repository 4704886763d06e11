"""Stored text: a corpus, its tokenizer, and the positions and sequences that count through it."""
