"""The training loop: the same code in one process and on many ranks."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from prism.data.sequences import NO_SEQUENCE, Batch, PositionSet, Sequences
from prism.errors import Interrupted
from prism.head.losses import PrototypeHead, StepStatistics, Strided
from prism.model import PrismForCausalLM
from prism.readout import NO_LOSS, NO_TARGET
from prism.run import Run
from prism.runtime import Runtime, uses_bf16
from prism.states import micro_batches, states_at
from prism.terminal import log, progress
from training.checkpoint import diverged, load_checkpoint, save_checkpoint, saved_checkpoints
from training.config import Config
from training.engine import TERMS, Engine, Objective, tune_for_training
from training.held_out import Predictor, measure
from training.metrics import Metrics
from training.polish import polished_sequences
from training.schedule import (
    DataOrder,
    drawn_positions,
    learning_rate_scale,
    loss_weights,
    scramble,
)
from training.zero import ZeroEngine

# A prototype that is re-seeded later than this has no time to settle.
_RESEED_UNTIL_SHARE = 0.8


class Trainer:
    """Positions that are `left_out` count as padding, so every step has the sequences it had."""

    def __init__(
        self,
        model: PrismForCausalLM,
        config: Config,
        order: DataOrder,
        runtime: Runtime,
        left_out: PositionSet | None = None,
    ) -> None:
        self._left_out = left_out
        self.model, self.config, self.order, self.runtime = model, config, order, runtime
        self.step, self.steps, self._total = 0, order.steps(config), order.total(config)
        self.tokens = 0
        self.seconds = 0.0
        self.tokens_timed = 0
        self._reader = ThreadPoolExecutor(1)
        self._ahead: tuple[np.ndarray, Future[Batch]] | None = None
        hardware = config.hardware
        tune_for_training(model, config, runtime.device)
        objective = Objective(model, loss_weights(1, self.steps, config.head)).train()
        count, self._batch_size = self._my_micro_batches(self._batch_at(1)).shape
        if runtime.patient_group is None:
            self.engine = Engine(objective, config, runtime)
        else:
            self.engine = ZeroEngine(objective, config, runtime, (count, self._batch_size))
        sharding = "one process, no sharding"
        if isinstance(self.engine, ZeroEngine):
            sharding = f"{runtime.count} rank(s), ZeRO-{hardware.zero}"
        log.info(
            f"Training for {self.steps:,} steps on {runtime.device.type} ({sharding}), in "
            f"{'bf16' if uses_bf16(hardware.precision, runtime.device) else 'fp32'}, with {count} "
            f"micro-batch(es) of {self._batch_size} sequences."
        )

    def resume(self, run: Run) -> None:
        saved = self.runtime.leader(lambda: saved_checkpoints(run.checkpoints_path))
        if not saved:
            return
        # AdamW makes its moments in its first step, so take one, and overwrite all that it did.
        self._learn(self._batch_at(1), 0.0)
        self.step, tokens = load_checkpoint(run.checkpoints_path / saved[-1].name, self.engine)
        self.tokens = self._tokens_so_far() if tokens is None else tokens
        log.info(f"Resuming after step {self.step:,}.")

    def _tokens_so_far(self) -> int:
        """For an older checkpoint, which does not say."""
        count = min(self._total, self.step * self.config.optimizer.batch_rows)

        def tokens(numbers: range) -> int:
            starts, ends = self.order.sequences.bounds(np.arange(numbers.start, numbers.stop))
            return int(self.order.times_read(count, numbers) @ (ends - starts))

        return sum(self.runtime.map(lambda mine: list(map(tokens, mine)), self.order.portions()))

    def train(self, run: Run, metrics: Metrics | None, should_stop: Callable[[], bool]) -> None:
        """Only the first rank has `metrics`. The last step is saved too, if polishing follows."""
        config, runtime = self.config, self.runtime
        with progress("Training", self.steps, self.step) as report:
            while self.step < self.steps:
                line = self.take_step()
                report(self.step, f"loss {line['train_loss']:.3f}")
                self._record(line, metrics)
                stops = bool(runtime.max(torch.tensor(int(should_stop()), device=runtime.device)))
                is_due = self.step % config.checkpoint.every_steps == 0
                if (
                    stops
                    or is_due
                    or (self.step == self.steps and polished_sequences(config, self.order))
                ):
                    keep = config.checkpoint.keep
                    save_checkpoint(run.checkpoints_path, self.engine, self.step, self.tokens, keep)
                if stops:
                    raise Interrupted(
                        f"stopped on request, with step {self.step} saved. "
                        "The same command resumes."
                    )

    def take_step(self) -> dict[str, Any]:
        started = time.perf_counter()
        config, head = self.config, self.model.head
        self.step += 1
        sequence_numbers = self._batch_at(self.step)
        scale = learning_rate_scale(self.step, self.steps, config.optimizer)
        self.engine.objective.weights = loss_weights(self.step, self.steps, config.head)
        statistics, terms = self._learn(sequence_numbers, scale)
        line: dict[str, Any] = dict(zip(TERMS[: None if head else 1], terms, strict=False))
        line["gradient_norm"] = self.engine.gradient_norm
        for name, value in line.items():
            if not math.isfinite(value) or (name == "gradient_norm" and value < 0):
                raise diverged(name, self.step)
        if head is not None:
            head.close_step(statistics)
            dead_K = head.idle_tokens >= config.head.dead_after_tokens
            line |= {"dead_prototypes": int(dead_K.sum()), "reseeded": 0}
            every = config.head.reseed_every_steps
            if every and self.step % every == 0 and self.step <= _RESEED_UNTIL_SHARE * self.steps:
                sequences, key = self.order.sequences, self._key(self.step)
                line["reseeded"] = _reseed(
                    self.engine, head, dead_K, sequences, sequence_numbers, self._batch_size, key
                )
        seconds = time.perf_counter() - started
        tokens = self.order.sequences.token_count(sequence_numbers)
        self.tokens += tokens
        self.tokens_timed += tokens
        self.seconds += seconds
        return (
            {"step": self.step, "tokens": self.tokens}
            | line
            | {
                "learning_rate": scale * config.optimizer.learning_rate,
                "tokens_per_second": tokens / seconds,
            }
        )

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        engine, head = self.engine, self.model.head
        predictor = Predictor(
            states=engine.states,
            readout=self.model.lm_head.readout(engine.read),
            bank=head.bank(*map(engine.read, head.parameters())) if head else None,
            mean_D=head.mean if head else None,
            batch_size=self._batch_size,
            runtime=self.runtime,
        )
        # With no text held out, one measurement on the training text is enough: the last.
        is_last = self.step == self.steps and not polished_sequences(self.config, self.order)
        return measure(predictor, self.order, self.config.log.evaluation_tokens, is_last)

    @torch.no_grad()
    def weights(self) -> dict[str, torch.Tensor]:
        """On every rank: all that was trained, in fp32 on the CPU, with no trace of DeepSpeed."""
        trained = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        weights = {name: self.engine.read(parameter).cpu() for name, parameter in trained}
        saved = {name for name, _ in self.model.named_buffers()} & self.model.state_dict().keys()
        return weights | {name: self.model.get_buffer(name).cpu() for name in saved}

    def _learn(
        self, sequence_numbers: np.ndarray, scale: float
    ) -> tuple[StepStatistics, list[float]]:
        sequences, mine = self.order.sequences, self._my_micro_batches(sequence_numbers)
        starts, ends = sequences.bounds(sequence_numbers)
        seen = Strided.at(self.step, self.config.head.stride, ends - starts)
        tokens = int((ends - starts).sum())
        if has_prompts := sequences.by_document and self.config.loss == "answers":
            tokens = max(1, int((self._targets(sequences.read(sequence_numbers)) >= 0).sum()))
        statistics = StepStatistics(tokens, len(mine), self.runtime, seen, has_prompts)
        self.engine.scale_learning_rate(scale)
        if self.config.model.dropout:
            torch.manual_seed(self._key(self.step * self.runtime.count + self.runtime.rank))
        # One copy for the whole step: each copy to a GPU waits for the work that is queued there.
        batch = self._read(mine.flatten())
        both = np.stack([batch.inputs, self._targets(batch)])
        # The head needs its columns, even if all that is in them is padding.
        both = np.pad(both, [(0, 0), (0, 0), (0, max(0, seen.columns.start + 1 - both.shape[2]))])
        both[1, :, batch.inputs.shape[1] :] = NO_TARGET
        parts = list(torch.from_numpy(both).to(self.runtime.device).split(mine.shape[1], 1))
        if sequences.by_document:
            widths = batch.counted.sum(1).reshape(mine.shape).max(1).clip(seen.columns.start + 1)
            parts = [part[..., :width] for part, width in zip(parts, widths, strict=True)]
        inputs, targets = zip(*parts, strict=True)
        return statistics, self.engine.step(inputs, targets, statistics).tolist()

    def _read(self, sequence_numbers: np.ndarray) -> Batch:
        """The next step's are read meanwhile: from a cold disk, each sequence takes about 10 ms."""
        sequences, ahead = self.order.sequences, self._ahead
        is_ready = ahead is not None and np.array_equal(ahead[0], sequence_numbers)
        batch = ahead[1].result() if ahead and is_ready else sequences.read(sequence_numbers)
        following = self._my_micro_batches(self._batch_at(self.step + 1)).flatten()
        self._ahead = following, self._reader.submit(sequences.read, following)
        return batch

    def _targets(self, batch: Batch) -> np.ndarray:
        targets, corpus = (
            np.where(batch.counted, batch.targets, NO_TARGET),
            self.order.sequences.corpus,
        )
        if corpus.conversations and self.config.loss == "answers":
            in_answers = corpus.in_answers(batch.positions[batch.counted])
            targets[batch.counted] = np.where(in_answers, batch.targets[batch.counted], NO_LOSS)
        if self._left_out is not None:
            targets[self._left_out.contains(batch.positions)] = NO_TARGET
        return targets

    def _record(self, line: dict[str, Any], metrics: Metrics | None) -> None:
        settings = self.config.log
        evaluates = self.step % settings.evaluate_every_steps == 0 or self.step == self.steps
        if evaluates:
            line |= (measured := self.evaluate())
            if not all(map(math.isfinite, measured.values())):
                raise diverged("the held-out loss", self.step)

        def write() -> None:
            assert metrics is not None
            metrics.record(line)

        if evaluates or line.get("reseeded") or self.step % settings.every_steps == 0:
            self.runtime.leader(write)

    def _batch_at(self, step: int) -> np.ndarray:
        size, sequences = self.config.optimizer.batch_rows, self.order.sequences
        # A benchmark may take more steps than a run has.
        left = self._total - (step - 1) * size
        numbers = self.order.take((step - 1) * size, left if 0 < left < size else size)
        if sequences.by_document:
            # Sorted by length, micro-batches need little padding.
            numbers = numbers[np.subtract(*sequences.bounds(numbers)).argsort(kind="stable")]
        return np.pad(numbers, (0, size - len(numbers)), constant_values=NO_SEQUENCE)

    def _my_micro_batches(self, sequence_numbers: np.ndarray) -> np.ndarray:
        return micro_batches(sequence_numbers, self.config.hardware.micro_batch_rows, self.runtime)

    def _key(self, number: int) -> int:
        return int(scramble(np.array([number]), self.config.seed)[0])


@torch.no_grad()
def _reseed(
    engine: Engine,
    head: PrototypeHead,
    dead_K: torch.Tensor,
    sequences: Sequences,
    sequence_numbers: np.ndarray,
    batch_size: int,
    key: int,
) -> int:
    """Give dead prototypes a new start, at states drawn from the batch."""
    dead = dead_K.nonzero()[:, 0]
    if len(dead) == 0:
        return 0
    positions = drawn_positions(sequences, sequence_numbers, len(dead), key)
    dead = dead[: len(positions)]
    states = states_at(engine.states, sequences, positions, engine.runtime, batch_size)
    prototypes_KD = engine.read(head.prototypes).clone()
    prototypes_KD[dead] = states if head.log_temperature is not None else states - head.mean
    engine.write(head.prototypes, prototypes_KD)
    head.idle_tokens[dead] = 0
    return len(dead)
