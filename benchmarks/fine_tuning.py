"""Fine-tuning on TOFU's questions and answers: against TRL's `SFTTrainer`, and the default recipe.

TRL gets our recipe and our micro-batches, which are sorted by length. The two trainers take turns,
a step each, so that both meet the same machine. Each pair of steps is one sample of their ratio.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import prism
from benchmarks.data import read
from benchmarks.publish import Cell, write_result
from benchmarks.workspace import claim
from prism.compute.runtime import Runtime, uses_bf16
from prism.run import Run
from prism.uncertainty import ratio_interval
from training import convert, evaluate, prepare, train
from training.config.recipes import Request
from training.data.order import DataOrder
from training.job import starting_model
from training.loop.trainer import Trainer, learning_rate_scale

Record = dict[str, Any]
TOFU = "instructions/tofu_report.jsonl.gz"
RANKS = {"Full": 0, "LoRA": 8}
_MEASURED = 48
_ANSWERED = 24
# The timed steps do not use the bank.
_SMALLEST_BANK = {"polish.tokens": 500, "head.prototypes": 32, "log.evaluation_tokens": 100}


def conversation(record: Record) -> Record:
    said = {"user": record["question"], "assistant": record["answer"]}
    return {"messages": [{"role": role, "content": text} for role, text in said.items()]}


def spread(records: list[Record], count: int) -> list[Record]:
    return records[:: max(1, len(records) // count)][:count]


def tokenized(tokenizer: Any, chat: Record) -> dict[str, list[int]]:
    """Through the token that ends the answer. The line break after it is never generated."""
    *asked, _ = chat["messages"]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    text = tokenizer.apply_chat_template(chat["messages"], tokenize=False).rstrip()
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


@torch.no_grad()
def answer_loss(model: Any, tokenizer: Any, chats: list[Record]) -> float:
    """By transformers' own labels, for both trainers' models."""
    model.float().eval()
    total = count = 0.0
    for chat in spread(chats, _MEASURED):
        parts = tokenized(tokenizer, chat).items()
        given = {name: torch.tensor([values], device=model.device) for name, values in parts}
        answer_tokens = int((given["labels"] >= 0).sum())
        total += answer_tokens * model(**given).loss.item()
        count += answer_tokens
    return total / count


class TakingTurns(TrainerCallback):
    """After each of TRL's steps, it takes the same step with ours, and times both."""

    def __init__(self, ours: Trainer) -> None:
        self._ours = ours
        self._turn_began = time.perf_counter()
        self.steps: list[dict[str, float]] = []

    def on_step_end(self, *arguments: Any, **named: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        trl_ended = time.perf_counter()
        tokens_before = self._ours.tokens
        self._ours.take_step()
        ours_ended = time.perf_counter()
        seconds = {"trl": trl_ended - self._turn_began, "ours": ours_ended - trl_ended}
        self.steps.append({"tokens": self._ours.tokens - tokens_before} | seconds)
        self._turn_began = ours_ended


def trl_trainer(name: str, ours: Trainer, chats: list[Record], out: Path) -> Any:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    config, device = ours.config, ours.runtime.device
    settings, rank = config.optimizer, config.lora.rank
    tokenizer = AutoTokenizer.from_pretrained(name)
    numbers = np.concatenate([ours.sequences_at(step + 1) for step in range(ours.steps)])
    rows = [tokenized(tokenizer, chats[number]) for number in numbers if number >= 0]

    class OnOurSchedule(SFTTrainer):
        def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer,
                lambda done: learning_rate_scale(done + 1, ours.steps, settings),
            )
            return self.lr_scheduler

    arguments = SFTConfig(
        str(out),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=ours.micro_batch_rows,
        gradient_accumulation_steps=ours.accumulation,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.beta1,
        adam_beta2=settings.beta2,
        adam_epsilon=settings.epsilon,
        max_grad_norm=settings.clip,
        # Its default recomputes activations, which would slow it.
        gradient_checkpointing=False,
        bf16=uses_bf16(config.hardware.precision, device),
        use_cpu=device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    # Ours chooses its attention kernel for the device, so TRL gets the same one.
    attention = ours.model.backbone.config._attn_implementation
    return OnOurSchedule(
        AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=attention
        ),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora if rank else None,
    )


def against_trl(
    name: str, chats: list[Record], rank: int, epochs: int, out: Path
) -> tuple[dict[str, Cell], list[dict[str, float]]]:
    """A row of the table, and each step's tokens and seconds."""
    base = Run(out / "base")
    convert(name, chats, base.path, changes=_SMALLEST_BANK)
    corpus = prepare(chats, out / "corpus", tokenizer=str(base.path), holdout=0)
    request = Request.of(base.path, {"epochs": epochs, "lora.rank": rank})
    config = request.config_for(corpus.manifest["summary"])
    order = DataOrder.of(corpus, config, start_token=True)
    runtime = Runtime.start("fp32", all_ranks=False)
    ours = Trainer(starting_model(config, order, base, runtime), config, order, runtime)
    theirs = trl_trainer(name, ours, chats, out / "trl")
    turns = TakingTurns(ours)
    theirs.add_callback(turns)
    theirs.train()

    # The first step warms up.
    tokens, our_seconds, trl_seconds = (
        np.array([step[key] for step in turns.steps[1:]]) for key in ("tokens", "ours", "trl")
    )
    ratio = trl_seconds.sum() / our_seconds.sum()
    interval = ratio_interval(trl_seconds, our_seconds)
    row: dict[str, Cell] = {
        "Answer loss": answer_loss(ours.model, theirs.processing_class, chats),
        "TRL's loss": answer_loss(theirs.model, theirs.processing_class, chats),
        "Tokens a second": tokens.sum() / our_seconds.sum(),
        "TRL's tokens a second": tokens.sum() / trl_seconds.sum(),
        "Speed over TRL's": [ratio, *interval] if interval else ratio,
    }
    return row, turns.steps


def default_recipe(name: str, chats: list[Record], out: Path) -> dict[str, dict[str, Cell]]:
    """On the first half of the records. The other half is about authors that it has not seen."""
    learned, unseen = chats[: len(chats) // 2], chats[len(chats) // 2 :]
    convert(name, learned, out / "Before")
    for kind, rank in RANKS.items():
        train(out / "Before", learned, out / kind, changes={"lora.rank": rank})
    turns = [chat["messages"] for chat in spread(learned, _ANSWERED)]
    table: dict[str, dict[str, Cell]] = {}
    for kind in ("Before", *RANKS):
        run = out / kind
        questions = [one[:-1] for one in turns]
        answers = prism.load(run).generate(questions, temperature=0, max_new_tokens=128)
        same = [answer == one[-1]["content"] for answer, one in zip(answers, turns, strict=True)]
        table[kind] = {
            "Loss on its records": evaluate(run, data=spread(learned, _MEASURED))["loss"],
            "Loss on the others": evaluate(run, data=spread(unseen, _MEASURED))["loss"],
            "Answers word for word": sum(same) / len(same),
        }
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=("trl", "recipe"))
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--records", type=int, default=400)
    add("--epochs", type=int, default=1, help="against TRL")
    arguments = parser.parse_args()
    out, name = arguments.out, arguments.model
    claim(out, {"model": name, "records": arguments.records})
    chats = list(map(conversation, spread(read(arguments.data / TOFU), arguments.records)))
    if arguments.part == "recipe":
        write_result(out / "recipe.json", {"recipe": default_recipe(name, chats, out)})
        return
    table, steps = {}, {}
    for kind, rank in RANKS.items():
        table[kind], steps[kind] = against_trl(name, chats, rank, arguments.epochs, out)
    write_result(out / "trl.json", {"trl": table}, steps=steps)


if __name__ == "__main__":
    main()
