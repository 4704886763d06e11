"""`export`: a model folder to hand to someone else, with its edits and none of its text."""

import copy
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from prism.edits.edit import Edit, as_edits
from prism.errors import PrismError, arg
from prism.lm import LanguageModel, load
from prism.model import PrismForCausalLM, quiet_transformers, save_model
from prism.run import MANIFEST, Run
from prism.storage import folder_bytes, holds_files, replacing

# What `made` may say in an export. Its other keys can hold keywords, labels or names of documents.
_SHAREABLE = (bool, int, float)


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    edits: Iterable[Edit | str | os.PathLike[str]] = (),
    *,
    backbone: bool = False,
    drop_edits: bool = False,
) -> dict[str, Any]:
    """Write a model that always runs with these edits, and that loads only with this package.

    With `backbone`, write the plain transformers model instead. That cannot hold an edit, so
    `drop_edits` must allow leaving any out.
    """
    folder, given = Path(out), as_edits(edits)
    if folder.is_file() or holds_files(folder):
        raise PrismError(f"{folder} is not an empty folder. Choose a new one for {arg('out')}.")
    if drop_edits and not backbone:
        raise PrismError(
            f"{arg('drop_edits')} goes with {arg('backbone')}. To export no edit, give no "
            f"{arg('edits')}."
        )
    lm = load(run).with_edits(*given)
    if backbone and lm.edits and not drop_edits:
        raise PrismError(
            "a plain backbone cannot hold edits, so it would behave as if never edited. "
            f"Leave out {arg('backbone')}, or pass {arg('drop_edits')}."
        )
    kept = [] if backbone else [_without_text(edit) for edit in lm.edits]
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with replacing(folder.absolute()) as partial:
        if backbone:
            with quiet_transformers():
                plain_backbone(lm.model).save_pretrained(partial)
        else:
            lm.model.config.edits = [edit.to_dict() for edit in kept]
            save_model(lm.model, partial)
        lm.corpus_tokenizer.save(partial)
        card = _model_card(Path(run), lm, kept, backbone)
        (partial / "README.md").write_text(card, encoding="utf-8")
    dropped = len(lm.edits) - len(kept)
    return {
        "folder": str(folder),
        "edits": len(kept),
        "dropped_edits": dropped,
        "bytes": folder_bytes(folder),
    }


def plain_backbone(model: PrismForCausalLM, is_tied: bool | None = None) -> Any:
    config = copy.deepcopy(model.config.text_config)
    if is_tied is None:
        is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    config.tie_word_embeddings = is_tied
    plain = AutoModelForCausalLM.from_config(config, trust_remote_code=False, dtype=model.dtype)
    plain.base_model.load_state_dict(model.backbone.state_dict())
    plain.get_output_embeddings().load_state_dict(model.lm_head.state_dict())
    return plain


def _without_text(edit: Edit) -> Edit:
    made = {
        key: value
        for key, value in edit.made.items()
        if key == "by" or isinstance(value, _SHAREABLE)
    }
    return Edit(edit.model, edit.operations, made)


def _model_card(source: Path, lm: LanguageModel, edits: list[Edit], backbone: bool) -> str:
    config = lm.model.config
    facts = {
        "Backbone": config.text_config.model_type,
        "Context": f"{lm.context:,} tokens",
        "Prototypes": "left out" if backbone else f"{config.prototypes:,}, {config.active} active",
        "Fingerprint in PRISM": lm.model.fingerprint(),
    }
    if (source / MANIFEST).is_file():
        manifest = Run(source).finished_manifest()
        if name := manifest["converted_from"]:
            # A local folder's whole path is nobody else's business.
            facts["Converted from"] = json.dumps(Path(name).name)
        if (loss := manifest["result"]["loss"]) is not None:
            facts["Held-out loss, unedited"] = f"{loss:.3f}"
    lines = ["---", "pipeline_tag: text-generation", "tags: [prism]", "---", ""]
    lines += ["# A PRISM model's backbone" if backbone else "# A PRISM model", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    if backbone:
        lines += [
            "",
            "This is an ordinary transformers model. It has no prototypes and **no edits**.",
        ]
    else:
        lines += ["", "It needs the `prism-lm` package, and does not load without it.", ""]
        lines += ["```python", "import prism", "", 'lm = prism.load("this-folder")', "```"]
    if edits:
        lines += [
            "",
            "## Edits",
            "",
            "They always apply, in this order. `config.json` has them.",
            "",
        ]
        for edit in edits:
            kinds = ", ".join(dict.fromkeys(operation.type for operation in edit.operations))
            lines.append(
                f"1. {kinds} on {len(edit.prototypes):,} prototype(s): `{json.dumps(edit.made)}`"
            )
        lines += ["", "An edit steers the output. It erases nothing from the weights, and anyone"]
        lines += ["who has this folder can take it off."]
    lines += [
        "",
        "The folder holds no corpus. The weights may still reproduce text that they learned.",
    ]
    return "\n".join(lines) + "\n"
