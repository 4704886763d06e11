"""Fine-tuning on questions and answers against TRL's `SFTTrainer`, and tracing its adapter.

TRL gets our recipe and our order of records. Every loss is measured by transformers alone.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import prism
from benchmarks.timing import measure
from benchmarks.workspace import claim, kept
from prism.run import Run
from prism.runtime import default_device, uses_bf16
from training import convert, evaluate, prepare, train
from training.config import Config
from training.run_folder import data_order
from training.schedule import learning_rate_scale

Record = dict[str, Any]
PARTS = ("recipe", "against-trl", "first-source")
RANK = 8
_MEASURED, _ANSWERED, _TRACED = 48, 24, 100


def read_records(data: str, folder: Path) -> list[Record]:
    documents = prepare(data, folder / "documents", holdout=0)
    return [{"id": one.id, **(one.conversation or {}), **one.metadata} for one in documents]


def write_records(path: Path, records: list[Record]) -> Path:
    lines = (json.dumps({key: one[key] for key in ("id", "messages")}) for one in records)
    path.write_text("\n".join(lines))
    return path


def reworded(record: Record) -> Record:
    said = {"user": record["paraphrased_question"], "assistant": record["paraphrased_answer"]}
    return record | {"messages": [{"role": role, "content": text} for role, text in said.items()]}


def spread(records: list[Record], count: int) -> list[Record]:
    return records[:: max(1, len(records) // count)][:count]


def tokenized(tokenizer: Any, record: Record) -> dict[str, list[int]]:
    """Through the token that ends the answer. The line break after it is never generated."""
    *asked, _ = record["messages"]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    text = tokenizer.apply_chat_template(record["messages"], tokenize=False).rstrip()
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


@torch.no_grad()
def answer_losses(model: Any, tokenizer: Any, records: list[Record]) -> dict[str, float]:
    def loss(some: list[Record]) -> float:
        total = count = 0.0
        for record in some:
            parts = tokenized(tokenizer, record).items()
            given = {name: torch.tensor([values], device=model.device) for name, values in parts}
            answer_tokens = int((given["labels"] >= 0).sum())
            total, count = total + answer_tokens * model(**given).loss.item(), count + answer_tokens
        return total / count

    model.eval()
    some = spread(records, _MEASURED)
    return {"loss": loss(some), "reworded_loss": loss(list(map(reworded, some)))}


def default_recipe(base: Path, records: list[Record], out: Path, lora: int) -> dict[str, Any]:
    """On the first half of the records. The other half is about authors that it has not seen."""
    learned, unseen = records[: len(records) // 2], records[len(records) // 2 :]
    data = write_records(out.with_suffix(".jsonl"), learned)
    found = {"steps": train(base, data, out, changes={"lora.rank": lora})["steps"]}
    for when, run in (("before", base), ("after", out)):
        for name, some in (("learned", learned), ("unseen", unseen)):
            asked = [{"messages": one["messages"]} for one in spread(some, _MEASURED)]
            measured = evaluate(run, data=asked)
            keys = ("loss", "prototype_kl", "top1_agreement", "random_bank_top1_agreement")
            content = ("content_agreement", "random_bank_content_agreement")
            found[f"{name}, {when}"] = {key: measured.get(key) for key in (*keys, *content)}
    turns = [one["messages"] for one in spread(learned, _ANSWERED)]
    answers = prism.load(out).generate(
        [one[:-1] for one in turns], temperature=0, max_new_tokens=128
    )
    same = [answer == one[-1]["content"] for answer, one in zip(answers, turns, strict=True)]
    return found | {"word_for_word": sum(same) / len(same)}


def ours(base: Path, data: Path, out: Path, changes: Record, records: list[Record]) -> Record:
    started = time.perf_counter()
    result = train(base, data, out, changes=changes)
    seconds, lm = time.perf_counter() - started, prism.load(out)
    times = {"step_seconds": result["tokens"] / result["tokens_per_second"], "seconds": seconds}
    return times | {"tokens": result["tokens"]} | answer_losses(lm.model, lm.tokenizer, records)


def trl(name: str, run: Run, out: Path, records: list[Record]) -> Record:
    """Trains as `run` did, and leaves the model or the adapter in `out`."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    config, order = Config.model_validate(run.manifest()["config"]), data_order(run, run.manifest())
    settings, steps, rank = config.optimizer, order.steps(config), config.lora.rank
    tokenizer, started = AutoTokenizer.from_pretrained(name), time.perf_counter()
    rows = [tokenized(tokenizer, records[number]) for number in order.take(0, order.total(config))]

    class Trainer(SFTTrainer):
        def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer,
                lambda done: learning_rate_scale(done + 1, steps, settings),
            )
            return self.lr_scheduler

    arguments = SFTConfig(
        str(out),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=config.hardware.micro_batch_rows,
        gradient_accumulation_steps=settings.batch_rows // config.hardware.micro_batch_rows,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.beta1,
        adam_beta2=settings.beta2,
        adam_epsilon=settings.epsilon,
        max_grad_norm=settings.clip,
        # Its default recomputes activations, which would slow it.
        gradient_checkpointing=False,
        bf16=uses_bf16("auto", default_device()),
        use_cpu=default_device().type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora if rank else None,
    )
    step_seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    times = {"step_seconds": step_seconds, "seconds": time.perf_counter() - started}
    return times | answer_losses(trainer.model, tokenizer, records)


def first_source(adapter: Path, data: Path, out: Path, records: list[Record]) -> Record:
    """Three commands, each from a cold start."""
    from attribution import Attributor

    question, answer = (turn["content"] for turn in records[0]["messages"])
    commands: dict[str, list[object]] = {
        "convert": [adapter, "--data", data, "--trained-on", "--out", out],
        "index": [out],
        "attribute": [out, "--chat", "--prompt", question, "--completion", answer],
    }
    seconds = {
        name: measure([sys.executable, "-m", f"prism_scripts.{name}", *flags]).seconds
        for name, flags in commands.items()
    }
    results = list(Attributor.open(out).attribute_many(spread(records, _TRACED), by="document"))
    own = [result.sources[0].id == result.id for result in results]
    return {"seconds": seconds, "own_record_first": sum(own) / len(own)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="TOFU's records, with their paraphrases")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=1, help="against TRL")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    out, name, epochs = arguments.out, arguments.model, arguments.epochs
    claim(out, {"data": arguments.data, "model": name, "epochs": epochs})
    records = read_records(arguments.data, out)
    data, base = write_records(out / "records.jsonl", records), out / "base"
    convert(name, write_records(out / "half.jsonl", records[: len(records) // 2]), base)
    report: Record = {}
    for kind, rank in (("full", 0), ("lora", RANK)):
        if "recipe" in arguments.parts:
            folder = out / f"recipe-{kind}"
            report[f"default recipe, {kind}"] = kept(
                folder.with_suffix(".json"), partial(default_recipe, base, records, folder, rank)
            )
        if "against-trl" in arguments.parts or (rank and "first-source" in arguments.parts):
            run, theirs = out / f"ours-{kind}", out / f"trl-{kind}"
            changes = {"epochs": epochs, "lora.rank": rank, "data.holdout": 0}
            one = kept(run.with_suffix(".json"), partial(ours, base, data, run, changes, records))
            other = kept(theirs.with_suffix(".json"), partial(trl, name, Run(run), theirs, records))
            ratios = {key: one[key] / other[key] for key in ("loss", "reworded_loss")}
            ratios["speed"] = other["step_seconds"] / one["step_seconds"]
            ratios["speed_with_the_bank"] = other["seconds"] / one["seconds"]
            report[kind] = {"ours": one, "trl": other, "ratios": ratios}
    if "first-source" in arguments.parts:
        tracing = partial(first_source, out / "trl-lora", data, out / "traced", records)
        found = kept(out / "first-source.json", tracing)
        epoch = report["lora"]["trl"]["step_seconds"] / epochs
        report["first source"] = found | {"epochs": sum(found["seconds"].values()) / epoch}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
