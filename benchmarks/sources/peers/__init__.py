"""Other people's methods. They run in an environment of their own, and import nothing of PRISM."""
