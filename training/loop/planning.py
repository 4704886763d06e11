"""What a run will need, worked out without allocating its model."""

import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils._triton import has_triton

from prism import limits
from prism.compute.runtime import Runtime
from prism.compute.states import micro_batches
from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model.folder import read_config
from prism.model.modeling import PrismConfig, PrismForCausalLM
from prism.run import Run
from prism.terminal import size_text
from training.bank.polish import polished_sequences
from training.config.reading import DataOptions
from training.config.recipes import Request
from training.config.schema import Config
from training.data.order import DataOrder
from training.data.preparing.prepare import prepare_corpus, prepared_corpus
from training.data.preparing.tokenizer_choice import existing_tokenizer
from training.data.readers.origins import origins_of
from training.finetune.adapters import add_adapter
from training.finetune.backbones import model_config
from training.loop.run_folder import check_same_shape
from training.loop.zero import BUCKET_ELEMENTS, users_stage

# One node.
_USUAL_GPUS = 8
# 40% of an H100's peak in bf16.
_USUAL_TFLOPS = 400.0
# A shard has each token's text and its id, and English has about 4.5 bytes a token.
_CORPUS_BYTES_PER_TOKEN = 7
# Known without a download, so that the presets can be planned on a node with no network.
_VOCABULARIES = {"openai-community/gpt2": 50257, "gpt2": 50257}
# From the index's layout, in docs/paper-run.md. Its blocks are kept until the merge has ended.
_INDEX_BYTES_PER_TOKEN = 39
_BLOCK_BYTES_PER_TOKEN = 45
# Building an index takes about this many forward passes, as measured at the 130M shape.
_INDEXING_PASSES = 1.15
# A job is refused only if the estimate is too large by more than it could be wrong.
_ESTIMATE_SLACK = 1.25
# The rest of a GPU goes to its context, NCCL's buffers, and the gaps between allocations.
_USABLE_SHARE = 0.85
# Four minutes of an H100, in which compiling pays for the minute that it takes.
_LONG_RUN_OPERATIONS = 1e17


def plan_on(
    request: Request, data: Any, gpus: int | None, tflops: float | None = None
) -> dict[str, Any]:
    """Epochs and conversations depend on the data, so raw data is then prepared, and not kept."""
    config = request.config
    parent = request.parent
    corpus = prepared_corpus(data)
    with tempfile.TemporaryDirectory() as folder:
        if data and corpus is None and (config.epochs or _starts_with_conversation(data, config)):
            tokenizer = Tokenizer.open(parent.model_path) if parent else None
            corpus = prepare_corpus(data, Path(folder) / "corpus", config.data, tokenizer)
        if corpus is not None:
            config = request.config_for(corpus.manifest["summary"])
        return plan(config, corpus, gpus, parent, tflops)


def _starts_with_conversation(data: Any, config: Config) -> bool:
    origins = (origin for origin in origins_of(data, config.data) if not origin.is_on_hub)
    return any(next(origin.preview()).conversation for origin in origins)


def plan(
    config: Config,
    data: Any = None,
    gpus: int | None = None,
    parent: Run | None = None,
    tflops: float | None = None,
) -> dict[str, Any]:
    """Precision "auto" is planned as bf16, which is what a recent GPU will use.

    `tflops` is what each GPU sustains, from which the hours are worked out.
    """
    if not 0 < (tflops := _USUAL_TFLOPS if tflops is None else tflops) < math.inf:
        raise PrismError(f"{arg('tflops')} is {tflops:g}. Give a number above 0, such as 400.")
    gpus = int(os.environ.get("WORLD_SIZE", _USUAL_GPUS)) if gpus is None else gpus
    limits.check_count("gpus", gpus, 1_000_000)
    corpus = prepared_corpus(data)
    if parent is None:
        shape = model_config(config, _vocabulary(config, corpus), 0)
    else:
        check_same_shape(parent, config)
        shape = read_config(parent.model_path)
    with torch.device("meta"):
        model = PrismForCausalLM(shape)
        if config.lora.rank:
            add_adapter(model, config.lora)
    parameters = model.num_parameters()
    trained = model.num_parameters(only_trainable=True)
    accumulation, sequences = _micro_batches(config, gpus)
    activations = activation_bytes(config, shape, sequences)
    steps = config.steps
    length = config.model.context
    total = steps * config.optimizer.batch_rows
    if corpus is not None and (config.epochs or corpus.conversations):
        order = DataOrder.of(corpus, config)
        steps = order.steps(config)
        length = order.sequences.usual_length
        total = order.total(config)
    tokens = total * length
    polished = polished_sequences(config, total, length) * length
    # Passages' mean states add a byte a token for each 96 of the width, up to 11.
    state_bytes = min(shape.hidden_size // 96, 11)
    indexed = min(tokens, corpus.train_tokens if corpus else tokens)
    # Operations for each token. Causal attention counts as half of the whole square.
    attention = 2 * config.model.layers * shape.hidden_size * config.model.context
    forward = 2 * parameters + attention
    backward = forward + 2 * trained + attention
    per_hour = 3600e12 * tflops * gpus
    return {
        "parameters": parameters,
        "backbone_parameters": model.backbone.num_parameters(),
        "bank_parameters": shape.prototypes * shape.hidden_size,
        "steps": steps,
        "tokens": tokens,
        "passes": corpus and tokens / corpus.train_tokens,
        "gpus": gpus,
        "micro_batch_rows": sequences,
        "accumulation": accumulation,
        "precision": "fp32" if config.hardware.precision == "fp32" else "bf16",
        "activation_bytes": activations,
        "memory_bytes": memory_by_stage(config, model, gpus),
        "disk_bytes": {
            # One more than is kept, while the newest is being written.
            "checkpoints": 12 * trained * (config.checkpoint.keep + 1),
            "polishing": (2 * shape.hidden_size + 4) * polished,
            "model": 4 * parameters,
            "corpus": _CORPUS_BYTES_PER_TOKEN * (corpus.token_count if corpus else tokens),
            "index": (_INDEX_BYTES_PER_TOKEN + state_bytes) * indexed,
            "indexing": (_BLOCK_BYTES_PER_TOKEN + state_bytes) * indexed,
        },
        "tflops": tflops,
        "hours": {
            "training": (forward + backward) * tokens / per_hour,
            "indexing": _INDEXING_PASSES * forward * indexed / per_hour,
        },
    }


def check_training_fits(config: Config, parent: Run | None, runtime: Runtime) -> None:
    """Before the text is read, and so for the smallest vocabulary: the bytes and a separator.

    A CPU's allocations succeed until they are touched, and the system then kills the job.
    """
    # What is left to choose counts at its cheapest.
    hardware = config.hardware.model_copy(update={"compile": config.hardware.compile is True})
    smallest = config.model_copy(update={"data": DataOptions(vocabulary=257), "hardware": hardware})
    planned = plan(smallest, None, runtime.count, parent)
    remedy = "Lower head.prototypes, model.context, the model's size or hardware.micro_batch_rows"
    # Every rank builds the whole model on its CPU.
    model_bytes = (2 if config.lora.rank else 4) * planned["parameters"]
    _check_fits(model_bytes, torch.device("cpu"), "the model", remedy)
    stage = 0 if runtime.patient_group is None else config.hardware.zero
    stage = 3 if stage == "auto" else stage
    _check_fits(planned["memory_bytes"][str(stage)], runtime.device, "training", remedy)


def with_hardware_chosen(
    config: Config, model: PrismForCausalLM, order: DataOrder, runtime: Runtime
) -> Config:
    """With a ZeRO stage, and whether to compile, in place of "auto". All ranks choose alike."""
    chosen: dict[str, Any] = {}
    if config.hardware.compile == "auto":
        tokens = order.total(config) * order.sequences.usual_length
        is_long = 6 * model.num_parameters() * tokens / runtime.count >= _LONG_RUN_OPERATIONS
        # Conversations come in every length, and Triton builds its kernels with a C compiler.
        can = runtime.device.type == "cuda" and not order.sequences.by_document
        chosen["compile"] = is_long and can and has_triton() and bool(shutil.which("gcc"))
    if config.hardware.zero == "auto":
        room = min(runtime.each(lambda: _memory_of(runtime.device)))
        chosen["zero"] = cheapest_stage(config, memory_by_stage(config, model, runtime.count), room)
    return config.model_copy(update={"hardware": config.hardware.model_copy(update=chosen)})


def cheapest_stage(config: Config, needed: dict[str, int], room: int) -> int:
    """Stage 1 reduces gradients once a step, and stages 2 and 3 at every micro-batch.

    Stage 0 is never cheaper: it sends gradients in fp32, and every rank makes the whole update.
    """
    if (named := users_stage(config)) in range(config.hardware.least_zero, 4):
        return int(named)
    stages = range(max(1, config.hardware.least_zero), 4)
    return next((stage for stage in stages if needed[str(stage)] <= _USABLE_SHARE * room), 3)


def memory_by_stage(config: Config, model: PrismForCausalLM, gpus: int) -> dict[str, int]:
    trained = model.num_parameters(only_trainable=True)
    frozen = (model.num_parameters() - trained) * (4 if config.hardware.precision == "fp32" else 2)
    activations = activation_bytes(config, model.config, _micro_batches(config, gpus)[1])
    return {
        str(stage): _peak_bytes(config, model.config, trained, activations, stage, gpus)
        + frozen // (gpus if stage == 3 else 1)
        for stage in range(4)
    }


def _micro_batches(config: Config, gpus: int) -> tuple[int, ...]:
    """How many each rank takes in a step, and the sequences in each."""
    numbers = np.arange(config.optimizer.batch_rows)
    runtime = Runtime(torch.device("meta"), count=gpus)
    return micro_batches(numbers, config.hardware.micro_batch_rows, runtime).shape


def check_bank_fits(config: Config, device: torch.device) -> None:
    """Fitting holds 8 copies in fp32: the bank, its gradient, two moments, and 4 in the metric."""
    needed = 4 * 8 * config.head.prototypes * config.model.width
    _check_fits(needed, device, "fitting the bank", "Lower head.prototypes")


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _check_fits(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if needed > _ESTIMATE_SLACK * (available := _memory_of(device)):
        raise PrismError(
            f"{what} needs about {size_text(needed)} of memory, and this {device.type} has "
            f"{size_text(available)}. {remedy}."
        )


def _vocabulary(config: Config, corpus: Corpus | None) -> int:
    if corpus is not None:
        return corpus.tokenizer.size
    if (name := config.data.tokenizer) is not None:
        return _VOCABULARIES.get(name) or existing_tokenizer(name).size
    return config.data.vocabulary


def activation_bytes(config: Config, shape: PrismConfig, sequences: int) -> int:
    """What the forward pass of one micro-batch keeps for the backward pass."""
    model = config.model
    width = shape.hidden_size
    size = 4 if config.hardware.precision == "fp32" else 2
    if shape.text_config.model_type == "gpt2":
        # Two norms' inputs and outputs, q, k, v, attention's output, and the MLP's 4D twice.
        block = size * 16 * width
    else:
        inner = getattr(shape.text_config, "intermediate_size", 4 * width)
        # The norms work in fp32, and the gated MLP keeps four tensors of its inner width.
        block = (size * 8 + 4 * 2) * width + size * 4 * inner
    kept = model.layers * block
    if config.hardware.activation_checkpointing:
        kept = model.layers * size * width + block
    ends = size * 3 * width + (4 * 3 * width + 40 * shape.active if shape.prototypes else 0)
    # The output layer's gradient, and the prototypes' best tokens with the gradient that they give.
    banks = 4 * (shape.vocab_size + 2 * shape.prototypes) * width
    if config.hardware.compile is not False:
        # The compiled loss holds all its logits, and then their gradient.
        ends += 2 * size * shape.vocab_size
    return sequences * model.context * (kept + ends) + banks


def _peak_bytes(
    config: Config, shape: PrismConfig, parameters: int, activations: int, stage: int, gpus: int
) -> int:
    """The larger of a step's two peaks: the backward pass, and the optimizer's update."""
    hardware = config.hardware
    size = 4 if hardware.precision == "fp32" else 2
    embedding = shape.vocab_size * shape.hidden_size
    if stage == 0:
        # Weights, gradients and two moments in fp32, and autocast's copy or a reduction's bucket.
        return 16 * parameters + max(activations + 4 * embedding, 4 * min(parameters, 500_000_000))
    share = parameters // gpus
    offloaded = hardware.offload != "none"
    weights = size * parameters
    if stage == 3:
        weights = 0 if hardware.offload == "all" else size * share
    gradients = 0 if offloaded else 4 * share
    if stage == 1:
        gradients = size * parameters
    optimizer = 0 if offloaded else 12 * share
    gathered = size * (embedding + BUCKET_ELEMENTS) if stage == 3 else 0
    backward = activations + gathered + size * (2 * embedding + min(parameters, BUCKET_ELEMENTS))
    update = 0 if offloaded else (4 + size) * share
    return weights + gradients + optimizer + max(backward, update)
