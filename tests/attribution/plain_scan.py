"""What a search should read, worked out one entry at a time."""

import faiss


def evenly(entries, most):
    """The middle one of each of `most` equal parts, or all."""
    count = int(min(len(entries), most))
    return [entries[int((n + 0.5) * (len(entries) / count))] for n in range(count)]


def shared_limit(counts, weights, limit):
    """Each probe reads in proportion to its weight, until all together reach the limit."""
    if sum(counts) <= limit:
        return counts
    pairs, low, high = list(zip(counts, map(float, weights), strict=True)), 0, 1e12
    for _ in range(100):
        rate = (low + high) / 2
        is_over = sum(min(count, rate * abs(weight)) for count, weight in pairs) > limit
        low, high = (low, rate) if is_over else (rate, high)
    return [min(count, max(16, int(high * abs(weight) + 1e-6))) for count, weight in pairs]


def stored_lists(segment):
    """The `IndexIVFPQ` within a segment's file, as plain FAISS opens it."""
    whole = faiss.read_index(str(segment / "lists.faiss"), faiss.IO_FLAG_ONDISK_SAME_DIR)
    lists = faiss.downcast_index(whole.index_ivf)
    lists.referenced_objects = [whole]
    return lists
