"""Attribution beside EK-FAC, a stored gradient index and BM25."""
