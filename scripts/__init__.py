"""One thin script for each command. Installed as `prism_scripts`.

Python puts a script's own folder first on its path, or the working folder for `-m`, and a launcher
adds that again. There `select.py` would hide Python's own module, and a user's `training/` would
hide our package. No command imports from either folder, so both are left out, as `python -P` does.
"""

import sys
from pathlib import Path

_SCRIPTS = Path(__file__).resolve().parent
_LEFT_OUT = {_SCRIPTS, Path.cwd()} - {_SCRIPTS.parent}
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in _LEFT_OUT]
