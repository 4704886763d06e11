"""The JSON file that says what a stored thing is, and in which version of its format."""

import json
from pathlib import Path
from typing import Any

from prism.errors import PrismError
from prism.storage.files import RESTORE, damaged, replacing
from prism.storage.migration import migrated
from prism.version import __version__

FORMAT_VERSIONS = {
    "corpus": 2,
    "run": 3,
    "checkpoint": 1,
    "model": 3,
    "index": 2,
    "edit": 2,
    "labels": 1,
    "ledger": 1,
    "changes": 1,
}


def check_version(kind: str, version: object, place: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise PrismError(f"{place} has no valid format version. Restore it from a copy.")
    if version > FORMAT_VERSIONS[kind]:
        raise PrismError(
            f"{place} is in {kind} format {version}, and this PRISM reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade PRISM."
        )


def read_manifest(path: Path, kind: str, remedy: str = RESTORE) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error, remedy) from None
    if not isinstance(manifest, dict) or manifest.get("format") != f"prism-{kind}":
        raise PrismError(f"{path} does not describe a PRISM {kind}. Check the path.")
    check_version(kind, manifest.get("version"), path)
    try:
        return migrated(kind, manifest)
    except (KeyError, TypeError) as error:
        raise damaged(path, f"a key is missing or wrong: {error}", remedy) from None


def write_manifest(path: Path, kind: str, content: dict[str, Any]) -> None:
    header = {"format": f"prism-{kind}", "version": FORMAT_VERSIONS[kind]}
    content = content | {"written_by": __version__}
    with replacing(path) as partial:
        partial.write_text(json.dumps(header | content, indent=1) + "\n", encoding="utf-8")
