"""From users' files to a corpus, and the order in which training reads it."""
