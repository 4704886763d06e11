"""A model with no residual against its dense twin, at `tiny`'s width and at a larger one.

Its bank reads some of the training text a second time, and learns from it. So the twin gets the
same: a new output layer, fitted to the same states with the same target. Finished runs are reused.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.workspace import claim, finish_anew, kept, split_off_test
from prism.lm import load
from prism.model_folder import save_model
from prism.run import Run
from prism.runtime import Runtime
from prism.states import in_order, pass_over, spread_sequences
from prism.storage import replacing
from prism.terminal import log
from training import evaluate, load_config, prepare, train
from training.config import Config
from training.polish import polished_sequences
from training.run_folder import data_order
from training.state_cache import cached_states

_KINDS: dict[str, dict[str, Any]] = {
    "no-residual": {"head.residual": False},
    "dense": {"model.dense": True},
}
_OUTPUT_RATES = (3e-4, 1e-3, 3e-3)
_CHOOSING_TOKENS = 50_000


def refit_output(run: Run, config: Config, out: Path) -> None:
    """The twin with an output layer of its own, at the rate that does best on held-out text."""
    lm = load(run.path)
    model, settings, order = lm.model, config.polish, data_order(run, run.manifest())
    runtime, start_VD = Runtime(model.device).at("auto"), model.lm_head.weight.detach()
    outputs = [start_VD.clone().requires_grad_() for _ in _OUTPUT_RATES]
    groups = [{"params": [one], "lr": r} for one, r in zip(outputs, _OUTPUT_RATES, strict=True)]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    count = min(polished_sequences(config, order), len(order))
    texts, share = [(order.sequences, order.take(0, count))], settings.next_token_share
    with cached_states(model, texts, run.path, runtime, lambda _, at: at >= 0) as cache:
        wanted = settings.passes * min(cache.tokens, settings.tokens)
        numbers = np.resize(np.random.default_rng(0).permutation(cache.tokens), wanted)
        batches = np.array_split(numbers, max(1, wanted // settings.batch_tokens))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for batch in batches:
            centred_TD, targets_T = cache.read(batch)
            states_TD = centred_TD + cache.mean_D
            with torch.no_grad(), runtime.autocast():
                wanted_TV = (states_TD @ start_VD.T).float().softmax(-1).mul_(1 - share)
                wanted_TV[torch.arange(len(batch)), targets_T] += share
                for output_VD in outputs:
                    errors_TV = (states_TD @ output_VD.T).float().softmax(-1).sub_(wanted_TV)
                    output_VD.grad = (errors_TV.T @ states_TD).float() / len(batch)
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        text = order.sequences.but(spans=[order.sequences.corpus.heldout_span])
        chosen = spread_sequences(text, _CHOOSING_TOKENS)
        held = in_order(pass_over(model.states, text, chosen, runtime))
        losses = [float(F.cross_entropy(held.states_TD @ one.T, held.targets_T)) for one in outputs]
    log.info(f"Held-out losses at the rates {_OUTPUT_RATES}: {losses}")
    model.lm_head.weight = torch.nn.Parameter(outputs[np.argmin(losses)].detach())
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    with replacing(out) as new:
        save_model(model, new)
        lm.corpus_tokenizer.save(new)


def measured(job: tuple[str, int, int], arguments: argparse.Namespace) -> dict[str, Any]:
    """The controls are for the first seed."""
    torch.set_num_threads(arguments.threads)
    (kind, width, seed), folder = job, arguments.out
    changes = {"tokens": arguments.tokens, "seed": seed, "model.width": width}
    # At `tiny`'s own rate, a wider model ends with a higher loss than `tiny` does.
    tiny = load_config("tiny")
    changes["optimizer.learning_rate"] = tiny.optimizer.learning_rate * tiny.model.width / width
    run, corpus = folder / f"{kind}-{width}-{seed}", folder / "corpus"
    train(load_config("tiny", changes | _KINDS[kind]), corpus, run)

    def tested(run: Path) -> dict[str, Any]:
        test = partial(evaluate, run, data=folder / "test.jsonl", tokens=arguments.test_tokens)
        return kept(folder / f"{run.name}.json", test)

    results = {kind: tested(run)}
    if seed == 0 and kind == "dense":
        if not (other := folder / f"refitted-{width}").exists():
            refit_output(Run(run), load_config("tiny", changes | _KINDS["no-residual"]), other)
        results["dense, output refitted"] = tested(other)
    elif seed == 0 and width == arguments.widths[0]:
        other = folder / f"kl-alone-{width}"
        finish_anew(run, other, corpus, {"polish.next_token_share": 0})
        results["no-residual, no next tokens"] = tested(other)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="the text to train on")
    add("--out", required=True, type=Path, help="a folder for the runs")
    add("--tokens", default="5M")
    add("--test-tokens", default="100k")
    add("--widths", nargs="+", type=int, default=[128, 256])
    add("--seeds", type=int, default=3, help="for the first width; the others get one")
    add("--jobs", type=int, default=2, help="runs at a time")
    add("--threads", type=int, default=1, help="for each run")
    arguments = parser.parse_args()
    claim(arguments.out, {"test_tokens": arguments.test_tokens})
    rest, _ = split_off_test(arguments.data, arguments.out)
    prepare(rest, arguments.out / "corpus")
    jobs = [
        (kind, width, seed)
        for number, width in enumerate(arguments.widths)
        for seed in range(1 if number else arguments.seeds)
        for kind in _KINDS
    ]
    results: dict[int, dict[str, list[dict[str, Any]]]] = {width: {} for width in arguments.widths}
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        found = pool.map(partial(measured, arguments=arguments), jobs)
        for (_, width, _), some in zip(jobs, found, strict=True):
            for kind, result in some.items():
                figures = {key: one for key, one in result.items() if isinstance(one, int | float)}
                results[width].setdefault(kind, []).append(figures)
    for kinds in results.values():
        for seeds in kinds.values():
            for ours, twin in zip(seeds, kinds["dense"], strict=False):
                ours["loss_against_twin"] = ours["loss"] / twin["loss"] - 1
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
