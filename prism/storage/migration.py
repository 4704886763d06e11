"""What earlier releases stored, brought to today's formats as it is opened.

All other code knows one format. Nothing here writes, so a read-only copy opens too. An index is
not migrated but rebuilt, by `attribution.index.migration`.
"""

from typing import Any

import pyarrow as pa
import torch

from prism.storage.fingerprint import digest

Manifest = dict[str, Any]

_PLAIN_SEQUENCES = {"by_document": False, "start_token": False}


def migrated(kind: str, manifest: Manifest) -> Manifest:
    """A manifest of any earlier version, with the keys that today's code reads."""
    # Release 0.1 recorded no checksums. `verify` lists such files as unchecked.
    manifest = {"checksums": {}} | manifest
    return _MANIFESTS[kind](manifest) if kind in _MANIFESTS else manifest


def _run(manifest: Manifest) -> Manifest:
    defaults = _PLAIN_SEQUENCES | {"loss": "answers", "checksum": None}
    if "fitted" in manifest:
        manifest["fitted"] = defaults | manifest["fitted"]
    manifest["trained"] = [defaults | entry for entry in manifest["trained"]]
    manifest["config"] = {"loss": "answers"} | manifest["config"]
    manifest["config"]["model"] = {"memory": False} | manifest["config"]["model"]
    return {"start_token": False, "summary": {}} | manifest


def _corpus(manifest: Manifest) -> Manifest:
    """Format 1 had no conversations, excluded nothing, and did not keep the user's records."""
    counts = {"conversations": 0, "longest_conversation": 0, "excluded": 0}
    summary = counts | manifest.get("summary", {})
    return manifest | {"summary": summary, "has_records": manifest["version"] > 1}


def _index(manifest: Manifest) -> Manifest:
    """Only as much as it takes to rebuild one."""
    if "segments" in manifest:
        manifest["segments"] = [_PLAIN_SEQUENCES | entry for entry in manifest["segments"]]
    return manifest


_MANIFESTS = {"run": _run, "corpus": _corpus, "index": _index}


def migrated_shard(batch: Any) -> Any:
    """A corpus's Arrow batch. Format 1 kept neither records nor the order of reading."""
    if "record" in batch.schema.names:
        return batch
    rows = len(batch)
    # Built from zeros, since pyarrow imports pandas to convert Python's values.
    zeros = pa.py_buffer(bytes(8 * (rows + 1)))
    records = pa.Array.from_buffers(pa.large_string(), rows, [None, zeros, zeros])
    turns = pa.Array.from_buffers(pa.uint32(), rows, [None, zeros])
    return batch.append_column("record", records).append_column("turn", turns)


def migrate_model(model: Any) -> None:
    """Format 1 hashed the fp32 weights alone, and its runs and edits know a model by that hash.

    The model keeps that name for as long as its weights and config stay as they are.
    """
    config = model.config
    if config.format_version == 1:
        weights = sorted(model.state_dict().items())
        first = digest(f"{config.form} {config.active}", weights, torch.float32)
        config.fingerprints = {model.fingerprint(): first}
        config.format_version = 2
