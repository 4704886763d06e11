"""The training loop: for pretraining, fine-tuning and retraining, on one rank or many."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.compute.states import micro_batches, states_at
from prism.data.sequences import NO_SEQUENCE, Batch, PositionSet
from prism.head.losses import LossWeights, PrototypeHead, StepStatistics, Strided
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import NO_LOSS, NO_TARGET
from prism.run import Run
from prism.terminal import log, progress
from training.bank.held_out import Predictor
from training.bank.polish import SETTLING_SHARE
from training.checkpoints import diverged, saved_checkpoints
from training.config.schema import Config, HeadSettings, OptimizerSettings
from training.data.order import DataOrder, drawn_positions, scramble
from training.loop.checkpoint import load_checkpoint
from training.loop.engine import TERMS, Engine, Objective, tune_for_training
from training.loop.planning import with_hardware_chosen
from training.loop.zero import ZeroEngine


def learning_rate_scale(step: int, steps: int, settings: OptimizerSettings) -> float:
    """For step 1 to `steps`: warm up, hold, then decay in a line to zero just after the end."""
    warmup = max(1, round(settings.warmup_share * steps))
    decay = min(round(settings.decay_share * steps), steps - warmup)
    return min(step / warmup, 1.0, (steps - step + 1) / (decay + 1))


def loss_weights(step: int, steps: int, settings: HeadSettings) -> LossWeights:
    """The head's terms grow from zero.

    At full weight from the start they make all states alike, which satisfies them and is a trap
    that cross-entropy does not escape. The bank still learns early: Adam ignores the scale.
    """
    scale = min(1.0, step / max(settings.least_ramp_steps, settings.ramp_share * steps))
    return LossWeights(
        r1=scale * settings.r1_weight,
        r2=scale * settings.r2_weight,
        residual=scale * settings.residual_weight,
        diversity=scale * settings.diversity_weight,
    )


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
        self.model = model
        self.config = config = with_hardware_chosen(config, model, order, runtime)
        self.order = order
        self.runtime = runtime
        self.step = 0
        self.steps = order.steps(config)
        self.tokens = 0
        # These two count only the steps that this process has taken.
        self.tokens_timed = 0
        self.seconds = 0.0
        # Counted before ZeRO-3 shards them.
        self.trained_parameters = model.num_parameters(only_trainable=True)
        self._left_out = left_out
        self._has_prompts = bool(order.sequences.corpus.conversations) and config.loss == "answers"
        self._reader = ThreadPoolExecutor(1)
        self._read_ahead: dict[int, Future[Batch]] = {}
        # This rank's micro-batches in a step, and the sequences in each.
        self.accumulation, self.micro_batch_rows = self._my_micro_batches(1).shape

        tune_for_training(model, config, runtime.device)
        objective = Objective(model, loss_weights(1, self.steps, config.head)).train()
        if runtime.patient_group is None:
            self.engine = Engine(objective, config, runtime)
        else:
            shape = (self.accumulation, self.micro_batch_rows)
            self.engine = ZeroEngine(objective, config, runtime, shape)

    def train(self, after_step: Callable[[dict[str, Any]], None] = lambda line: None) -> None:
        """Take the steps that are left. `after_step` gets each one's line of metrics."""
        with progress("Training", self.steps, self.step) as report:
            while self.step < self.steps:
                line = self.take_step()
                report(self.step, f"loss {line['train_loss']:.3f}")
                after_step(line)

    def take_step(self) -> dict[str, Any]:
        started = time.perf_counter()
        config = self.config
        self.step += 1
        scale = learning_rate_scale(self.step, self.steps, config.optimizer)
        self.engine.scale_learning_rate(scale)
        self.engine.objective.weights = loss_weights(self.step, self.steps, config.head)
        numbers = self.sequences_at(self.step)
        statistics, line = self._learn(numbers)
        for name, value in line.items():
            # DeepSpeed gives a norm of -1 for one that is not finite.
            if not math.isfinite(value) or (name == "gradient_norm" and value < 0):
                raise diverged(name, self.step)
        if (head := self.model.head) is not None:
            head.close_step(statistics)
            dead = (head.idle_tokens >= config.head.dead_after_tokens).nonzero()[:, 0]
            line["dead_prototypes"] = len(dead)
            line["reseeded"] = self._reseed(head, dead, numbers)
        tokens = self.order.sequences.token_count(numbers)
        seconds = time.perf_counter() - started
        self.tokens += tokens
        self.tokens_timed += tokens
        self.seconds += seconds
        return {
            "step": self.step,
            "tokens": self.tokens,
            **line,
            "learning_rate": scale * config.optimizer.learning_rate,
            "tokens_per_second": tokens / seconds,
        }

    def resume(self, run: Run) -> None:
        saved = self.runtime.leader(lambda: saved_checkpoints(run.checkpoints_path))
        if not saved:
            return
        # Moments are made in the first step, so take one, and overwrite all that it did.
        self.step = 1
        self._learn(self.sequences_at(1))
        self.step = load_checkpoint(run.checkpoints_path / saved[-1].name, self.engine)
        read = min(self.step * self.config.optimizer.batch_rows, self.order.total(self.config))
        self.tokens = self.order.tokens_read(read)
        log.info(f"Resuming after step {self.step:,}.")

    @torch.no_grad()
    def predictor(self) -> Predictor:
        """The model as it is now, however it is sharded."""
        engine, head = self.engine, self.model.head
        return Predictor(
            states=engine.states,
            readout=self.model.lm_head.readout(engine.read),
            bank=head.bank(*map(engine.read, head.parameters())) if head else None,
            mean_D=head.mean if head else None,
            runtime=self.runtime,
            batch_size=self.micro_batch_rows,
        )

    @torch.no_grad()
    def weights(self) -> dict[str, Tensor]:
        """On every rank: all that was trained, in fp32 on the CPU, with no trace of DeepSpeed."""
        trained = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        weights = {name: self.engine.read(parameter).cpu() for name, parameter in trained}
        saved = {name for name, _ in self.model.named_buffers()} & self.model.state_dict().keys()
        return weights | {name: self.model.get_buffer(name).cpu() for name in saved}

    def _learn(self, numbers: np.ndarray) -> tuple[StepStatistics, dict[str, Any]]:
        """One update, from this rank's part of these sequences."""
        runtime = self.runtime
        starts, ends = self.order.sequences.bounds(numbers)
        seen = Strided.at(self.step, self.config.head.stride, ends - starts)
        inputs, targets = self._on_device(self._read(), least_width=seen.columns.start + 1)
        tokens = int((ends - starts).sum())
        if self._has_prompts:
            with_loss = torch.stack([(part >= 0).sum() for part in targets]).sum()
            tokens = max(1, int(runtime.sum(with_loss)))
        statistics = StepStatistics(tokens, self.accumulation, runtime, seen, self._has_prompts)
        if self.config.model.dropout:
            torch.manual_seed(self._key(self.step * runtime.count + runtime.rank))
        values = self.engine.step(inputs, targets, statistics).tolist()
        terms = dict(zip(TERMS, values, strict=False))
        return statistics, terms | {"gradient_norm": self.engine.gradient_norm}

    def _read(self) -> Batch:
        """The next step's are read meanwhile: from a cold disk, each sequence takes about 10 ms."""

        def read(step: int) -> Batch:
            return self.order.sequences.read(self._my_micro_batches(step).flatten())

        ahead = self._read_ahead.get(self.step)
        batch = ahead.result() if ahead else read(self.step)
        self._read_ahead = {self.step + 1: self._reader.submit(read, self.step + 1)}
        return batch

    def _on_device(self, batch: Batch, least_width: int) -> tuple[list[Tensor], list[Tensor]]:
        """Each micro-batch's inputs and targets. The head needs `least_width`, even of padding."""
        padding = [(0, 0), (0, max(0, least_width - batch.inputs.shape[1]))]
        inputs = np.pad(batch.inputs, padding)
        targets = np.pad(self._targets(batch), padding, constant_values=NO_TARGET)
        # One copy for the whole step: each copy to a GPU waits for the work that is queued there.
        both = torch.from_numpy(np.stack([inputs, targets])).to(self.runtime.device)
        parts = list(both.split(self.micro_batch_rows, 1))
        if self.order.sequences.by_document:
            widths = batch.counted.sum(1).reshape(len(parts), -1).max(1).clip(least_width)
            parts = [part[..., :width] for part, width in zip(parts, widths, strict=True)]
        return [part[0] for part in parts], [part[1] for part in parts]

    def _targets(self, batch: Batch) -> np.ndarray:
        targets = np.where(batch.counted, batch.targets, NO_TARGET)
        if self._has_prompts:
            in_answers = self.order.sequences.corpus.in_answers(batch.positions[batch.counted])
            targets[batch.counted] = np.where(in_answers, batch.targets[batch.counted], NO_LOSS)
        if self._left_out is not None:
            targets[self._left_out.contains(batch.positions)] = NO_TARGET
        return targets

    def sequences_at(self, step: int) -> np.ndarray:
        size = self.config.optimizer.batch_rows
        done = (step - 1) * size
        left = self.order.total(self.config) - done
        # Reading ahead goes past the last step, and so may a benchmark.
        numbers = self.order.take(done, left if 0 < left < size else size)
        if self.order.sequences.by_document:
            # Longest first, so that micro-batches need little padding.
            starts, ends = self.order.sequences.bounds(numbers)
            numbers = numbers[np.argsort(starts - ends, kind="stable")]
        return np.pad(numbers, (0, size - len(numbers)), constant_values=NO_SEQUENCE)

    def _my_micro_batches(self, step: int) -> np.ndarray:
        rows = self.config.hardware.micro_batch_rows
        return micro_batches(self.sequences_at(step), rows, self.runtime)

    @torch.no_grad()
    def _reseed(self, head: PrototypeHead, dead: Tensor, numbers: np.ndarray) -> int:
        """When it is due, give dead prototypes a new start at states of these sequences."""
        every = self.config.head.reseed_every_steps
        is_due = every and self.step % every == 0 and self.step <= SETTLING_SHARE * self.steps
        if not is_due or len(dead) == 0:
            return 0
        engine = self.engine
        sequences = self.order.sequences
        positions = drawn_positions(sequences, numbers, len(dead), self._key(self.step))
        dead = dead[: len(positions)]
        states = states_at(engine.states, sequences, positions, self.runtime, self.micro_batch_rows)
        prototypes_KD = engine.read(head.prototypes).clone()
        prototypes_KD[dead] = states if head.log_temperature is not None else states - head.mean
        engine.write(head.prototypes, prototypes_KD)
        head.idle_tokens[dead] = 0
        return len(dead)

    def _key(self, number: int) -> int:
        return int(scramble(np.array([number]), self.config.seed)[0])
