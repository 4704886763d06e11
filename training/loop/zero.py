"""Training under DeepSpeed's ZeRO, and its settings. The only module that imports DeepSpeed."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import distributed_c10d

from prism.compute.runtime import Runtime, meeting, uses_bf16
from prism.errors import PrismError, first_line
from prism.head.losses import StepStatistics
from prism.storage.text_files import TextFile
from prism.terminal import log
from training.config.schema import Config
from training.config.settings import flattened
from training.loop.engine import Engine, Objective
from training.loop.optimizer import Optimizer, Piece

# A tenth of DeepSpeed's default, which sets aside 2 GB in fp32 whatever the model.
BUCKET_ELEMENTS = 50_000_000

# Keys that would change what is learned, or that the checkpoints could not follow.
_OURS = {
    "train_batch_size": "optimizer.batch_rows",
    "train_micro_batch_size_per_gpu": "hardware.micro_batch_rows",
    "gradient_accumulation_steps": "hardware.micro_batch_rows",
    "gradient_clipping": "optimizer.clip",
    "zero_optimization.stage": "hardware.zero",
    "bf16.enabled": "hardware.precision",
    "fp16.enabled": "hardware.precision",
    "data_types.buffer_dtype": "hardware.precision",
    "optimizer": "the optimizer section",
    "scheduler": "the optimizer section",
}


def deepspeed_settings(config: Config, shape: tuple[int, int], bf16: bool) -> dict[str, Any]:
    """Ours, with the user's own JSON laid over them."""
    hardware = config.hardware
    assert hardware.zero != "auto"
    zero: dict[str, Any] = {"stage": hardware.zero}
    if hardware.zero in (1, 2):
        zero |= {"reduce_bucket_size": BUCKET_ELEMENTS, "allgather_bucket_size": BUCKET_ELEMENTS}
    if hardware.zero == 2 and torch.cuda.is_available():
        zero["overlap_comm"] = True
    if hardware.zero == 3:
        zero |= {
            "reduce_bucket_size": BUCKET_ELEMENTS,
            # Only vectors stay whole. At DeepSpeed's default a small model is not sharded at all.
            "stage3_param_persistence_threshold": 4 * config.model.width,
        }
    if hardware.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if hardware.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    settings = {
        "gradient_accumulation_steps": shape[0],
        "train_micro_batch_size_per_gpu": shape[1],
        "gradient_clipping": config.optimizer.clip,
        "zero_optimization": zero,
        # Stage 0 has no fp32 copy to reach, so it keeps fp32 weights and casts as it goes.
        "bf16": {"enabled": bf16 and hardware.zero > 0},
        "fp16": {"enabled": False},
        # torch's fused AdamW serves offloading too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        # This timer would wait for the device twice in every step.
        "timers": {"throughput": {"enabled": False}},
    }
    if bf16 and hardware.zero >= 2:
        # At stage 1 this would bring another of DeepSpeed's optimizers, with other internals.
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    if bf16 and hardware.zero == 0:
        settings["torch_autocast"] = {
            "enabled": True,
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],
        }
    if hardware.deepspeed_json is not None:
        own = flattened(settings) | {"train_batch_size": config.optimizer.batch_rows}
        for key, value in _users_settings(Path(hardware.deepspeed_json)).items():
            setting = _OURS.get(key) or _OURS.get(key.partition(".")[0])
            if setting is None:
                _assign(settings, key, value)
            elif value != (bf16 if key == "bf16.enabled" else own.get(key)):
                raise PrismError(
                    f'{hardware.deepspeed_json}: "{key}" is {json.dumps(value)}, which disagrees '
                    f'with the config. Remove it or make it "auto", and set {setting}.'
                )
    return settings


def users_stage(config: Config) -> Any:
    """The one that the user's own JSON names, if any."""
    if (path := config.hardware.deepspeed_json) is None:
        return None
    return _users_settings(Path(path)).get("zero_optimization.stage")


def _users_settings(path: Path) -> dict[str, Any]:
    """Dotted keys, without those left to "auto"."""
    if not path.is_file():
        raise PrismError(f"{path} does not exist. Check hardware.deepspeed_json.")

    def refuse(constant: str) -> None:
        raise PrismError(f"{path} holds {constant}, which is no setting's value. Mend it.")

    try:
        text = "".join(TextFile(path, None, log.warning).lines())
        settings = json.loads(text, parse_constant=refuse)
    except json.JSONDecodeError as error:
        raise PrismError(f"{path}, line {error.lineno}: {error.msg}. Mend the JSON.") from None
    if not isinstance(settings, dict):
        raise PrismError(f"{path} should hold one JSON object of DeepSpeed settings.")
    return {key: value for key, value in flattened(settings).items() if value != "auto"}


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        settings = settings.setdefault(section, {})
    settings[name] = value


def join_ranks(timeout_minutes: float) -> Runtime:
    if not torch.accelerator.is_available():
        # Spares each rank DeepSpeed's warning that it found no accelerator.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError as error:
        raise PrismError(f"a launcher needs DeepSpeed ({first_line(error)}). Install it.") from None

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # An operator for CPU inference: it needs a compiler and leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if (accelerator := deepspeed.get_accelerator()).device_name() != "cpu":
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    with meeting():
        timeout = timedelta(minutes=timeout_minutes)
        deepspeed.init_distributed(auto_mpi_discovery=False, timeout=timeout)
    # The engine casts for itself.
    return Runtime.start("fp32", all_ranks=True)


class ZeroEngine(Engine):
    def __init__(
        self, objective: Objective, config: Config, runtime: Runtime, shape: tuple[int, int]
    ) -> None:
        """`shape` is this rank's number of micro-batches, and the sequences in each."""
        import deepspeed

        self.objective = objective
        self.runtime = runtime
        self.gradient_norm = 0.0
        self._deepspeed = deepspeed
        self._has_stepped = False
        self._stage = int(config.hardware.zero)
        # DeepSpeed averages over micro-batches and ranks, and our parts are meant to be summed.
        self._parts = shape[0] * runtime.count
        bf16 = uses_bf16(config.hardware.precision, runtime.device)
        # DeepSpeed would make its fp32 copy from weights that it has already rounded to bf16.
        trained = [p for p in objective.parameters() if p.requires_grad]
        unrounded = [p.detach() for p in trained] if bf16 and self._stage else []
        self.optimizer = Optimizer(objective.model, config.optimizer, replace(runtime, bf16=bf16))
        settings = deepspeed_settings(config, shape, bf16)
        try:
            self._engine, *_ = deepspeed.initialize(
                model=objective, optimizer=self.optimizer, config=settings
            )
        except (AssertionError, ValueError, KeyError, TypeError) as error:
            if config.hardware.deepspeed_json is None:
                raise
            cause = " ".join(str(error).split())[:300]
            raise PrismError(f"{config.hardware.deepspeed_json}: {cause}. Mend it.") from None
        # ZeRO clones the world's group, and the clone has torch's default timeout.
        timeout = timedelta(minutes=config.hardware.timeout_minutes)
        # torch 2.14 gave this function a public name, and warns of the old one.
        set_timeout = getattr(distributed_c10d, "set_timeout", None)
        (set_timeout or distributed_c10d._set_pg_timeout)(timeout, self._engine.data_parallel_group)
        for parameter, value in zip(trained, unrounded, strict=False):
            self.write(parameter, value)
        if self._stage:
            self.optimizer.pieces = list(self._sharded(self.optimizer.pieces))

    def _sharded(self, matrices: list[Piece]) -> Iterator[Piece]:
        """Stage 3 splits every matrix. The others split only those at the edge of a shard."""
        zero, runtime = self._engine.optimizer, self.runtime
        for whole in matrices:
            parameter: Any = whole.holder
            if self._stage == 3:
                group, offset, share = zero.grad_position[zero.get_param_id(parameter)]
                holder = zero.fp32_partitioned_groups_flat[group]
                start = min(runtime.rank * share, whole.size)
                size = min(share, whole.size - start)
            else:
                # Muon's group is the last.
                holder = zero.single_partition_of_fp32_groups[-1]
                start = offset = size = 0
                if (mapping := parameter._hp_mapping) is not None:
                    start = mapping.lp_fragment_address.start
                    offset = mapping.hp_fragment_address.start
                    size = mapping.hp_fragment_address.numel
            is_split = int(runtime.max(torch.tensor(size, device=runtime.device))) < whole.size
            if size or is_split:
                yield Piece(whole.shape, whole.scale, holder, size, start, offset, is_split)

    def forward(self, *batch: Tensor | StepStatistics) -> tuple[Tensor, ...]:
        return self._engine(*batch)

    def learn(self, loss: Tensor, is_last: bool) -> None:
        self._engine.backward(loss * self._parts)
        if is_last and self._stage == 0:
            # Only ZeRO's optimizers report the norm.
            gradients = [p.grad for p in self.objective.parameters() if p.grad is not None]
            self.gradient_norm = float(nn.utils.get_total_norm(gradients))
        self._engine.step()
        if not is_last or self._stage == 0:
            return
        self.gradient_norm = float(self._engine.get_global_grad_norm())
        if self._stage < 3 and not self._has_stepped:
            # DeepSpeed ties parameters to their moments after the first group's first step, when
            # the other groups have none yet.
            self._engine.optimizer._relink_hp_params_optimizer_state()
        self._has_stepped = True

    def states(self, inputs_BL: Tensor) -> Tensor:
        states_TD = super().states(inputs_BL)
        if self._stage == 3:
            # ZeRO-3 has prefetched the head, which did not run, and cannot write to it in flight.
            # The engine's method of this name also collects garbage, at half a second a call.
            self._engine.optimizer.empty_partition_cache()
        return states_TD

    def read(self, parameter: Tensor, moment: str | None = None) -> Tensor:
        if self._stage == 0:
            return super().read(parameter, moment)
        if not parameter.requires_grad:
            with self._deepspeed.zero.GatheredParameters([parameter], enabled=self._stage == 3):
                return parameter.detach().clone()
        if moment:
            return self._deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
        return self._deepspeed.utils.safe_get_full_fp32_param(parameter)

    def write(self, parameter: Tensor, value: Tensor, moment: str | None = None) -> None:
        """A parameter lives twice under ZeRO: in the optimizer's fp32 copy, and in the model."""
        utils = self._deepspeed.utils
        value = value.to(self.runtime.device)
        if self._stage == 0:
            super().write(parameter, value, moment)
        elif self._stage < 3 and moment:
            utils.safe_set_full_optimizer_state(parameter, value, moment)
        elif self._stage < 3:
            utils.safe_set_full_fp32_param(parameter, value)
            parameter.data.copy_(value)
        elif moment:
            utils.safe_set_local_optimizer_state(parameter, self._own_part(value), moment)
        else:
            utils.safe_set_local_fp32_param(parameter, self._own_part(value))
            with self._deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.data.copy_(value)

    def _own_part(self, value: Tensor) -> Tensor:
        """DeepSpeed's own setter fails when the ranks do not divide a tensor's size."""
        padded = F.pad(value.flatten(), (0, -value.numel() % self.runtime.count))
        return padded.chunk(self.runtime.count)[self.runtime.rank]

    def held_share(self) -> float:
        """The share of the parameters that this rank holds between steps."""
        parameters: list[Any] = list(self.objective.parameters())
        held = sum(getattr(p, "ds_tensor", p).numel() for p in parameters)
        return held / sum(getattr(p, "ds_numel", p.numel()) for p in parameters)

    def bucket_elements(self) -> int:
        """The most gradients that are reduced at once, at stages 1 to 3."""
        return self._engine.optimizer.reduce_bucket_size

    def close(self) -> None:
        self._engine.destroy()
