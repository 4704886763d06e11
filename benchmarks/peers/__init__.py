"""Other people's methods. They run in an environment of their own, and import nothing of PRISM."""

import sys

# The peers install these two and use neither. transformers imports them if they are there, which
# fails when they were built for another torch, as PyPI's are beside a CPU build.
sys.modules.update(dict.fromkeys(("torchvision", "torchaudio")))  # type: ignore[arg-type]
