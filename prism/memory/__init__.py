"""Prototypes with values, which training writes to, and the ledger of who wrote what."""
