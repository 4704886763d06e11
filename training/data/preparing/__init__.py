"""From documents to a corpus."""
