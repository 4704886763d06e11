"""Stored text: a corpus, its tokenizer, and the positions and rows that count through it."""
