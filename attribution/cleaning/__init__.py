"""Finding bad records with no query, and keeping or dropping those behind one."""
