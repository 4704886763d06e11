"""The ledger: what each training token wrote to a memory, kept by prototype on disk.

A token has one row, and an entry in the list of each prototype of its code. A prototype's value is

    value = Σ weight × row / (1 + Σ weight)

over its list, so whatever the memory changes is a sum over tokens. Nothing else is in a value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.errors import PrismError
from prism.run import RESTORE_RECORD, Run
from prism.storage.checksums import check_files, checksums
from prism.storage.files import damaged, replacing
from prism.storage.manifests import read_manifest, write_manifest

MANIFEST = "ledger.json"
ENTRY = np.dtype([("position", "<u4"), ("weight", "<f2")])
# A row's numbers are whole, from -7 to 7, and two share a byte. Finer ones learned no better.
_LEVELS = 7
_ELEMENTS_AT_ONCE = 1 << 22


def packed(rows_TD: Tensor) -> tuple[Tensor, Tensor]:
    """Rows as the ledger keeps them: their bytes, and a scale for each."""
    scales_T = rows_TD.abs().amax(1) / _LEVELS
    levels_TD = (rows_TD / scales_T[:, None].clamp(min=1e-30)).round() + _LEVELS
    low, high = F.pad(levels_TD, (0, rows_TD.shape[1] % 2)).to(torch.uint8).chunk(2, 1)
    return low | high << 4, scales_T


def unpacked(bytes_T: Tensor, scales_T: Tensor, width: int) -> Tensor:
    levels_TD = torch.cat([bytes_T & 15, bytes_T >> 4], 1)[:, :width]
    return levels_TD.float().sub_(_LEVELS).mul_(scales_T[:, None])


def rounded(tensor: Tensor) -> Tensor:
    """A memory is stored in bf16. It is rounded when made, so that what is saved is what ran."""
    return tensor.bfloat16().float()


@dataclass(frozen=True)
class Lists:
    """Some prototypes' entries, end to end. `owners` numbers those prototypes from 0.

    `shares` are the weights over their prototype's usage: how much of a row is in the value.
    """

    owners: np.ndarray
    positions: np.ndarray
    weights: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True)
class Ledger:
    """`rows` and `scales` go by position in the run's corpus.

    Prototype `i` has the `entries` from `starts[i]` to `starts[i + 1]`. Its `name` is a hash of the
    text up to the token that gave its key.
    """

    rows: np.ndarray
    scales: np.ndarray
    starts: np.ndarray
    entries: np.ndarray
    names: np.ndarray

    @classmethod
    def open(cls, run: Run, fingerprint: str) -> "Ledger":
        """For the model with this fingerprint. Its files are mapped, not read."""
        run.finished_manifest()
        manifest = read_manifest(run.ledger_path / MANIFEST, "ledger", RESTORE_RECORD)
        if manifest.get("model_fingerprint") != fingerprint:
            raise PrismError(
                f"{run.ledger_path} is for other weights than {run.model_path}. {RESTORE_RECORD}."
            )
        recorded = manifest["checksums"].items()
        check_files({run.ledger_path / name: one for name, one in recorded}, RESTORE_RECORD)
        return cls(*(_mapped(run.ledger_path / f"{one.name}.npy") for one in fields(cls)))

    def save(self, folder: Path, fingerprint: str) -> None:
        with replacing(folder) as partial:
            partial.mkdir()
            for name, array in vars(self).items():
                np.save(partial / f"{name}.npy", array)
            recorded = checksums(partial, partial.iterdir())
            content = {"model_fingerprint": fingerprint, "checksums": recorded}
            write_manifest(partial / MANIFEST, "ledger", content)

    @property
    def sizes_K(self) -> np.ndarray:
        return np.diff(self.starts)

    def lists(self, prototypes: np.ndarray, is_gone: np.ndarray | None = None) -> Lists:
        """`is_gone` marks positions that count as if they had never been written."""
        firsts = self.starts[prototypes]
        sizes = self.starts[prototypes + 1] - firsts
        owners = np.arange(len(sizes)).repeat(sizes)
        entries = self.entries[np.arange(len(owners)) + (firsts - sizes.cumsum() + sizes)[owners]]
        positions = entries["position"].astype(np.int64)
        weights = entries["weight"].astype(np.float32)
        if is_gone is not None:
            weights[is_gone[positions]] = 0
        usage = 1 + np.bincount(owners, weights, len(sizes))
        return Lists(owners, positions, weights, (weights / usage[owners]).astype(np.float32))

    def rows_at(self, positions: np.ndarray, width: int) -> Tensor:
        bytes_T = torch.from_numpy(self.rows[positions])
        return unpacked(bytes_T, torch.from_numpy(self.scales[positions]), width)

    def in_parts(self, prototypes: np.ndarray, width: int) -> Iterator[np.ndarray]:
        """Groups of these prototypes whose rows fit in memory together."""
        ends = (self.starts[prototypes + 1] - self.starts[prototypes]).cumsum()
        cuts = np.flatnonzero(np.diff(ends * width // _ELEMENTS_AT_ONCE)) + 1
        return filter(len, np.split(prototypes, cuts))

    def values(
        self, prototypes: np.ndarray, width: int, is_gone: np.ndarray | None = None
    ) -> Tensor:
        found = [torch.empty(0, width)]
        for some in self.in_parts(prototypes, width):
            lists = self.lists(some, is_gone)
            positions, rows = np.unique(lists.positions, return_inverse=True)
            values_KD = F.embedding_bag(
                torch.from_numpy(rows),
                self.rows_at(positions, width),
                torch.from_numpy(lists.owners.searchsorted(np.arange(len(some)))),
                mode="sum",
                per_sample_weights=torch.from_numpy(lists.shares),
            )
            found.append(values_KD)
        return torch.cat(found)

    def nats(self, prototypes: np.ndarray, pulls_KD: Tensor) -> tuple[Lists, np.ndarray]:
        """What each entry of these sorted prototypes adds, given the pull on their values."""
        width = pulls_KD.shape[1]
        lists = self.lists(prototypes)
        nats = np.empty(len(lists.owners))
        step = _ELEMENTS_AT_ONCE // 16 // width + 1
        for start in range(0, len(nats), step):
            part = slice(start, start + step)
            rows_TD = self.rows_at(lists.positions[part], width)
            nats[part] = rows_TD.mul_(pulls_KD[lists.owners[part]]).sum(1).numpy()
        return lists, nats * lists.shares

    def entries_at(self, is_marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries at marked positions, after each one's prototype. It reads every list."""
        found = np.flatnonzero(is_marked[self.entries["position"]])
        return self.starts.searchsorted(found, "right") - 1, self.entries[found]


def _mapped(path: Path) -> Any:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise damaged(path, error, RESTORE_RECORD) from None
