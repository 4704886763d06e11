"""One spelling for the names of fields and config keys."""

import re
from functools import lru_cache


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """Case, spaces, hyphens and underscores do not tell names apart."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())
