"""Training that writes only to a memory, and keeps a ledger of it."""
