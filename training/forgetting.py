"""`forget`: a new run without some records."""

import glob
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from pydantic import BaseModel

from prism.compute.ranks import Ranks, is_launched
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.data.fields import Conditions
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model.base import load_base
from prism.model.folder import devices_for, load_model, place
from prism.run import Run
from prism.storage.files import PARTIAL, check_place, locked, remove
from training.config.reading import DataOptions
from training.config.recipes import Request, supported_prototypes
from training.config.schema import Config, config_from
from training.config.settings import flattened
from training.conversion import fit, keep_base
from training.data.preparing.prepare import stored_documents
from training.finetune.adapters import join_adapters, merged, plain_lora_modules, save_adapter
from training.finetune.unlearning import unlearn
from training.job import train_on
from training.loop.process import start_ranks
from training.loop.run_folder import data_order, open_run, parent_model, run_corpus, start_run
from training.memory.job import Start, write_run
from training.receipt import Probe, Totals, receipt_of
from training.retraining import parent_of


def forget(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    where: Conditions = None,
    sources: Any = None,
    exact: bool = False,
    parent: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Write at `out` a run without some records and their copies. `run` is not changed.

    `where` maps fields to a value or a list of values, or is "FIELD=VALUE". Or `sources` is an
    attribution, or a file of its JSON, whose blamed records go.

    A memory deletes their rows and prototypes, and refits the records nearest to them. With `exact`
    it is trained again, and so is any run that has no memory. `parent` is where the run that such a
    run started from is now, if that has moved. A model that was tuned elsewhere, and converted with
    its base, unlearns them in its weights, which is approximate.

    It gives the `forgotten` ids, and a `receipt` with the loss on each before and after.
    """
    started = time.perf_counter()
    if (where is None) == (sources is None):
        raise PrismError(f"say what to forget by {arg('where')} or by {arg('sources')}, not both.")
    home = Run(run)
    manifest = home.finished_manifest()
    config = Config.model_validate(manifest["config"])
    unlearns = bool(manifest.get("base")) and not exact and parent is None
    needs_no_parent = unlearns or (home.has_memory() and parent is None)
    start = None if needs_no_parent else parent_of(home, parent)
    corpus = home.corpus()
    is_named = corpus.meeting(where, "where") if sources is None else _blamed(sources, corpus)
    is_gone = corpus.with_copies(is_named)
    _check_forgettable(home, corpus, is_gone)
    if unlearns and is_launched():
        raise PrismError("unlearning runs in one process, on all its GPUs. Use no launcher.")
    runtime = start_ranks(config.hardware)
    runtime.leader(lambda: _check_out(Path(out), home))
    documents = stored_documents(corpus, is_kept=~is_gone)
    options = DataOptions(holdout=corpus.manifest["recipe"]["holdout"])
    probe = Probe(data_order(home, manifest).sequences, is_gone, config.loss == "all", runtime)
    request = [manifest["id"], exact, np.flatnonzero(is_gone).tolist()]
    base = None
    with _staged(Path(out), request, runtime) as new:
        if home.has_memory():
            memory = Start.of_run(home)
            before = probe(memory.model)
            base = probe(memory.model, as_base=True)
            plain = config.model_copy(update={"data": options})

            def kept() -> Corpus:
                return run_corpus(new, plain, documents, memory.tokenizer)

            result = write_run(new, memory, {}, kept, runtime, carries=not exact)
        elif unlearns:
            before, base, result = _unlearned(home, new, documents, is_gone, probe, runtime)
        else:
            before = probe(parent_model(home))
            base = probe(parent_model(start), as_base=True) if start else None
            again = _for_retraining(config, options, corpus, is_gone, start)
            result = train_on(
                runtime, Request(again, start), documents, new, tokenizer=corpus.tokenizer
            )
        after = probe(load_model(new.model_path))
    is_refitted = home.has_memory() and not exact
    receipt: dict[str, Any] = receipt_of(probe, before, after, base) | {
        "out": str(out),
        "method": "unlearned" if unlearns else "refitted" if is_refitted else "retrained",
        "approximate": unlearns or is_refitted,
        "refitted_sequences": result.get("refitted_sequences", 0),
        "seconds": time.perf_counter() - started,
    }
    receipt["notes"] = _notes(home, receipt, has_parent=start is not None)
    return {"forgotten": [one["id"] for one in receipt["records"]], "receipt": receipt}


def _unlearned(
    home: Run, new: Run, documents: Any, is_gone: np.ndarray, probe: Probe, runtime: Runtime
) -> tuple[Totals, Totals, dict[str, Any]]:
    """The new run is a conversion of the cured model, so its bank and text lack the records too."""
    manifest = home.finished_manifest()
    [declared] = home.exposures()
    model = parent_model(home)
    model.head = None
    model.config.residual = True
    place(model, devices_for(model, runtime.device))
    base = load_base(home, runtime.device)
    assert base is not None
    before, in_base = probe(model), probe(base, as_base=True)
    has_adapter = home.adapter_path.is_dir()
    modules = plain_lora_modules(home.adapter_path) if has_adapter else None
    is_gone_at = declared.corpus.at_positions(is_gone)
    adapted, held = unlearn(model, base, declared, is_gone_at, modules or [])
    tokenizer = Tokenizer.open(home.model_path)
    stored = flattened(manifest["config"])
    config = config_from(
        {k: v for k, v in stored.items() if not k.startswith("data.")}, {"data.holdout": 0}
    )
    origin = {
        key: manifest[key] for key in ("converted_from", "trained_on", "declared_epochs", "base")
    }

    def start() -> dict[str, Any]:
        corpus = run_corpus(new, config, documents, tokenizer)
        size = min(config.head.prototypes, supported_prototypes(config, corpus.train_tokens))
        sized = config_from(flattened(config.model_dump()), {"head.prototypes": size})
        return start_run(new, sized, corpus, None, base_model=None, **origin)

    with open_run(new, runtime, start) as started:
        keep_base(new, base, None)
        save_adapter(adapted.cpu(), new.adapter_path, manifest["base_model"])
        # One adapter must lead to the cured model, from a model that the user has.
        is_joined = bool(modules) and join_adapters(home.adapter_path, new.adapter_path)
        if not is_joined and (has_adapter or not manifest["base_model"]):
            remove(new.adapter_path)
        merged(adapted, "the adapter")
        fit(new, model, tokenizer, started, runtime.at(config.hardware.precision))
    return before, in_base, {"refitted_sequences": held}


class _Listed(BaseModel):
    place: tuple[str, int]


class _Attributed(BaseModel):
    """What forgetting needs of an `Attribution`."""

    by: str
    sources: list[_Listed]
    blamed_places: list[tuple[str, int]] | None = None


def _blamed(sources: Any, corpus: Corpus) -> np.ndarray:
    """An attribution that cannot say which records are to blame gives those that it lists."""
    name = arg("sources")
    try:
        if isinstance(sources, str | os.PathLike):
            name = os.fspath(sources)
            sources = json.loads(Path(sources).read_bytes())
        found = _Attributed.model_validate(sources, from_attributes=True)
    except OSError as error:
        raise PrismError(f"{name} cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, RecursionError):
        raise PrismError(
            f"{name} is not one attribution. Give what prism attribute --json prints for a prompt, "
            "or what Attributor.attribute returns."
        ) from None
    places = found.blamed_places
    if places is None and found.by not in ("passage", "document"):
        raise PrismError(f"{name} lists the values of a field. Give them with {arg('where')}.")
    places = [one.place for one in found.sources] if places is None else places
    if not places:
        raise PrismError(f"{name} blames no record. Name the records with {arg('where')}.")
    if any(home != corpus.fingerprint or not 0 <= number < len(corpus) for home, number in places):
        raise PrismError(
            f"{name} names text that is not this run's own. Attribute again on this run, or forget "
            "on the run that trained on it."
        )
    return np.isin(np.arange(len(corpus)), [number for _, number in places])


def _check_forgettable(run: Run, corpus: Corpus, is_gone: np.ndarray) -> None:
    if is_gone.all():
        raise PrismError("that is every record, which leaves the base model. Name fewer.")
    hashes = corpus.hashes(np.flatnonzero(is_gone))
    for earlier in run.exposures()[:-1]:
        if any(np.isin(theirs, hashes).any() for theirs, _ in earlier.corpus.hashes_and_edges()):
            raise PrismError(
                f"the earlier run {earlier.run_name} has these records too. Forget them there, and "
                "train further from the result."
            )


def _check_out(out: Path, run: Run) -> None:
    check_place(out)
    if out.resolve().is_relative_to(run.path.resolve()):
        raise PrismError(f"{run.path} stays as it is. Choose a folder outside it for {arg('out')}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PrismError(f"{out} is not an empty folder. Choose a new one for {arg('out')}.")


@contextmanager
def _staged(out: Path, request: object, ranks: Ranks) -> Iterator[Run]:
    """A run that takes the name `out` once it is whole. The same request resumes it."""
    out = out.resolve()
    digest = xxhash.xxh3_64_hexdigest(json.dumps(request).encode())
    staging = out.with_name(f"{out.name}.{digest}{PARTIAL}")

    def sweep() -> None:
        """What another request left may hold records that this one forgets."""
        for other in set(out.parent.glob(f"{glob.escape(out.name)}.{'?' * 16}{PARTIAL}")) - {
            staging
        }:
            with locked(other):
                remove(other)

    ranks.leader(sweep)
    yield Run(staging)
    ranks.leader(lambda: staging.replace(out))


def _for_retraining(
    config: Config, options: DataOptions, corpus: Corpus, is_gone: np.ndarray, parent: Run | None
) -> Config:
    changes: dict[str, Any] = {}
    weights = config.data.weights or corpus.manifest["recipe"]["weights"]
    left = set(map(corpus.origin, np.flatnonzero(~is_gone).tolist()))
    origins = zip(corpus.manifest["origins"], weights, strict=False)
    changes["data.weights"] = [weight for origin, weight in origins if origin["name"] in left]
    if parent is not None and (parent.is_pretrained() or parent.fitted()) and config.polishes:
        # A converted model's bank was fitted on text, most often on these very records.
        tokens = int((~corpus.at_positions(is_gone))[: corpus.train_tokens].sum())
        changes |= {"head.trained": False, "head.inherited": False}
        changes["head.prototypes"] = min(
            config.head.prototypes, supported_prototypes(config, tokens)
        )
    return config_from(flattened(config.model_copy(update={"data": options}).model_dump()), changes)


def _notes(run: Run, receipt: dict[str, Any], has_parent: bool) -> list[str]:
    notes = [f"{run.path} still holds the records. Delete it, and what was exported from it."]
    if receipt["method"] == "refitted":
        notes.append(
            "The kept records' rows were fitted beside the forgotten ones, and a refit only "
            f"approaches a run that never had them. For that very run: {arg('exact', True)}"
        )
    if receipt["method"] == "unlearned":
        notes.append(
            "This is approximate: the weights were moved away from the records, and never lacked "
            "them. Other wordings, or further training, may bring them back. To be sure, write the "
            "data without them by prism select, and fine-tune again."
        )
        notes.append(
            f"For a model that loads without PRISM: export it with {arg('backbone', True)}."
        )
    if any(one["still_given_by"] == "kept records" for one in receipt["records"]):
        notes.append("Kept records still teach some of the answers. Attribute those to find them.")
    if not run.has_memory():
        notes.append(f"To ask the new run for sources, index it: prism index {receipt['out']}")
        if not has_parent and receipt["method"] == "retrained":
            notes.append("The tokenizer is kept. If this run trained it, it read the records.")
    return notes
