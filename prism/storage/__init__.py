"""Files: whole writes, manifests, checksums, and what earlier releases stored."""
