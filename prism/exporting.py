"""`export`: a model folder to hand to someone else, with its edits and none of its text."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from prism.data.chat import stop_at_turn_ends
from prism.data.tokenizer import Tokenizer
from prism.edits.edit import Edit, as_edits
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.model.folder import read_config, save_generation_settings, save_model, stored_dtype
from prism.model.modeling import PrismConfig, plain_backbone, quiet_transformers
from prism.run import MANIFEST, Run
from prism.storage.checksums import checksums
from prism.storage.files import check_place, copy_folder, creating, folder_bytes
from prism.terminal import log

CHECKSUMS = "checksums.json"

_HOW_TO_LOAD = """\
It needs PRISM, which you install from its repository or its wheel. Without it, transformers says
that it does not know the model type `prism`, and upgrading transformers does not help.

```python
import prism

print(prism.load("this-folder").generate("Once"))

# Once prism is imported, transformers opens it too.
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("this-folder")
```"""
_CARD = """\
---
pipeline_tag: text-generation
tags: [prism]
---

# {title}

{facts}

{usage}

The folder holds no corpus. The weights may still reproduce text that they learned.
"""
_PLAIN = "This is an ordinary transformers model. It has no prototypes and **no edits**."
_EDITS = """

## Edits

They always apply, in this order. `config.json` has them.

{}
An edit steers the output. It erases nothing from the weights, and anyone
who has this folder can take it off."""


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    edits: Iterable[Edit | str | os.PathLike[str]] = (),
    *,
    backbone: bool = False,
    drop_edits: bool = False,
    adapter: bool = False,
) -> dict[str, Any]:
    """Write a model that always runs with these edits, and that loads only with this package.

    With `backbone`, write the plain transformers model instead. That cannot hold an edit, so
    `drop_edits` must allow leaving any out. With `adapter`, write the LoRA adapter that the run
    trained, for peft.
    """
    folder = Path(out)
    given = as_edits(edits)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise PrismError(f"{folder} is not an empty folder. Choose a new one for {arg('out')}.")
    check_place(folder)
    if drop_edits and not backbone:
        raise PrismError(
            f"{arg('drop_edits')} goes with {arg('backbone')}. To export no edit, give no "
            f"{arg('edits')}."
        )
    if adapter and (backbone or given):
        raise PrismError(
            f"an adapter is exported alone. Leave out {arg('backbone')} and {arg('edits')}."
        )
    if adapter:
        return _export_adapter(Run(run), folder)
    lm = load(run, device="cpu").with_edits(*given)
    if backbone:
        _check_plain(lm.model.config, "backbone")
    if backbone and lm.edits and not drop_edits:
        raise PrismError(
            "a plain backbone cannot hold edits, so it would behave as if never edited. "
            f"Leave out {arg('backbone')}, or pass {arg('drop_edits')}."
        )
    stop_at_turn_ends(lm.model.generation_config, lm.corpus_tokenizer)
    kept = [] if backbone else [_without_text(edit) for edit in lm.edits]
    # Before the weights are cast to the precision in which they are stored.
    card = _model_card(Path(run), lm, kept, backbone)
    with _new_export(folder, card) as partial:
        if backbone:
            with quiet_transformers():
                plain_backbone(lm.model).to(stored_dtype(lm.model)).save_pretrained(partial)
            save_generation_settings(lm.model, partial)
        else:
            lm.model.config.edits = [edit.to_dict() for edit in kept]
            save_model(lm.model, partial)
        lm.corpus_tokenizer.save(partial)
    return _summary(folder, len(kept), len(lm.edits) - len(kept))


@contextmanager
def _new_export(folder: Path, card: str | None = None) -> Iterator[Path]:
    """Yield an empty folder to fill. Its files lose their local paths, and gain checksums."""
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with creating(folder) as partial:
        partial.mkdir()
        yield partial
        for path in partial.glob("*config.json"):
            settings = json.loads(path.read_bytes(), object_hook=_without_local_paths)
            path.write_text(json.dumps(settings, indent=2) + "\n")
        recorded = checksums(partial, partial.iterdir())
        (partial / CHECKSUMS).write_text(json.dumps(recorded, indent=1) + "\n")
        # The card has no checksum, since it is there to be added to.
        if card:
            (partial / "README.md").write_text(card, encoding="utf-8")


def _without_local_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where a model was loaded from, and peft where an adapter's base is."""
    return {
        key: value
        for key, value in settings.items()
        if key != "_name_or_path"
        and not (key.endswith(("name_or_path", "_file")) and Path(str(value)).is_absolute())
    }


def _summary(folder: Path, edits: int, dropped: int) -> dict[str, Any]:
    size = folder_bytes(folder)
    return {"folder": str(folder), "edits": edits, "dropped_edits": dropped, "bytes": size}


def _check_plain(config: PrismConfig, flag: str) -> None:
    if config.memory:
        raise PrismError(
            f"all that this model learned is in its memory, so its {flag} would be the base "
            f"model. Leave out {arg(flag, True)}."
        )
    if not config.residual:
        raise PrismError(
            "this model has no residual: it predicts from its prototypes, so without them its "
            f"{flag} would make other predictions. Leave out {arg(flag, True)}."
        )


def _export_adapter(run: Run, folder: Path) -> dict[str, Any]:
    run.finished_manifest()
    if not run.adapter_path.is_dir():
        raise PrismError(
            f"{run.path} was not trained with an adapter that it can export. Leave out "
            f"{arg('adapter', True)}."
        )
    _check_plain(read_config(run.model_path), "adapter")
    with _new_export(folder) as partial:
        copy_folder(run.adapter_path, partial)
        tokenizer = Tokenizer.open(run.model_path)
        tokenizer.save(partial)
        # The base's own settings may not stop where a turn ends.
        generation = GenerationConfig.from_pretrained(run.model_path)
        stop_at_turn_ends(generation, tokenizer)
        generation.to_json_file(partial / "generation_config.json")
    if not json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path"):
        remedy = "Give peft the model that you converted, or its base if that was an adapter"
        if parent := run.manifest()["parent"]:
            remedy = f"To write that out, export {parent['path']} with {arg('backbone', True)}"
        log.warning(f"This adapter names no base, since its base is no published model. {remedy}.")
    return _summary(folder, 0, 0)


def _without_text(edit: Edit) -> Edit:
    """Only numbers stay in `made`. The rest can hold keywords, labels or documents' names."""
    made = {k: v for k, v in edit.made.items() if k == "by" or isinstance(v, int | float)}
    return Edit(edit.model, edit.operations, made)


def _model_card(source: Path, lm: LanguageModel, edits: list[Edit], backbone: bool) -> str:
    config = lm.model.config
    facts = {
        "Backbone": config.text_config.model_type,
        "Context": f"{lm.context:,} tokens",
        "Prototypes": "left out" if backbone else f"{config.prototypes:,}, {config.active} active",
        "Fingerprint in PRISM": lm.model.fingerprint(),
    }
    if config.memory:
        facts["Memory"] = (
            "keys and values, and no ledger. Each key is a state of the training text, so whoever "
            "has this folder can test whether a guessed text was trained on"
        )
    if not config.residual:
        facts["Residual"] = "none: the logits are the baseline plus the active prototypes"
    if (source / MANIFEST).is_file():
        manifest = Run(source).finished_manifest()
        if name := manifest["converted_from"]:
            # A local folder's whole path is nobody else's business.
            facts["Converted from"] = json.dumps(Path(name).name)
        if (loss := manifest["result"]["loss"]) is not None:
            facts["Held-out loss, unedited"] = f"{loss:.3f}"
    listed = ""
    for edit in edits:
        kinds = ", ".join(dict.fromkeys(operation.type for operation in edit.operations))
        made = json.dumps(edit.made)
        listed += f"1. {kinds} on {len(edit.prototypes):,} prototype(s): `{made}`\n"
    return _CARD.format(
        title="A PRISM model's backbone" if backbone else "A PRISM model",
        facts="\n".join(f"- {name}: {value}" for name, value in facts.items()),
        usage=_PLAIN if backbone else _HOW_TO_LOAD + (_EDITS.format(listed) if edits else ""),
    )
