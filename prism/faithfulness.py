"""How much of the prediction the prototypes carry.

The logits are `W z` whatever the bank holds, so the test is to drop the residual and see what is
left. Two references give the figures a scale: the mean state alone, and a bank of states drawn
at random.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from prism.bank import Bank
from prism.ranks import Ranks
from prism.sparse import chunks
from prism.states import States, log_probabilities

_KEYS = (
    "loss",
    *("prototype_loss", "prototype_kl", "top1_agreement"),
    *("baseline_loss", "baseline_kl", "baseline_top1_agreement"),
    *("random_bank_loss", "random_bank_kl", "random_bank_top1_agreement"),
    "r2",
)


@torch.no_grad()
def measure_loss(parts: Iterable[States], output_VD: Tensor, ranks: Ranks) -> dict[str, float]:
    totals = torch.zeros(2, dtype=torch.float64, device=ranks.device)
    for part in parts:
        totals[0] -= log_probabilities(part.states_TD, output_VD, part.targets_T).sum()
        totals[1] += len(part.targets_T)
    loss, tokens = ranks.sum(totals).tolist()
    return {"loss": loss / tokens, "evaluated_tokens": int(tokens)}


@torch.no_grad()
def measure_faithfulness(
    parts: Iterable[States], output_VD: Tensor, bank: Bank, random_bank: Bank, ranks: Ranks
) -> dict[str, float]:
    """Means over all ranks' tokens. The baseline is the random bank's centre, the mean state."""
    totals = torch.zeros(len(_KEYS) + 1, dtype=torch.float64, device=ranks.device)
    best_cosine_K = torch.full((len(bank.prototypes_KD),), -1.0, device=ranks.device)
    for part in parts:
        for chunk in chunks(len(part.targets_T), len(output_VD), ranks.device, least=256):
            states_TD, targets_T = part.states_TD[chunk], part.targets_T[chunk]
            full_TV = (states_TD @ output_VD.T).log_softmax(-1)
            sums = [-full_TV.gather(1, targets_T[:, None]).sum()]
            for reduced in (
                bank.reconstruct(bank.mixture(states_TD)),
                random_bank.centre_D[None],
                random_bank.reconstruct(random_bank.mixture(states_TD)),
            ):
                sums += _compare(full_TV, (reduced @ output_VD.T).log_softmax(-1), targets_T)
            cosines_TK = bank.cosines(states_TD)
            best_cosine_K = torch.maximum(best_cosine_K, cosines_TK.amax(0))
            totals[:-1] += torch.stack([*sums, cosines_TK.amax(1).sum()])
            totals[-1] += len(targets_T)
    *totalled, tokens = ranks.sum(totals).tolist()
    return {key: total / tokens for key, total in zip(_KEYS, totalled, strict=True)} | {
        "r1": ranks.max(best_cosine_K).mean().item(),
        "evaluated_tokens": int(tokens),
    }


def _compare(full_TV: Tensor, reduced_TV: Tensor, targets_T: Tensor) -> list[Tensor]:
    """The summed loss, KL from the full model, and agreements on the likeliest token."""
    agreements = (reduced_TV.argmax(-1) == full_TV.argmax(-1)).sum().float()
    reduced_TV = reduced_TV.expand_as(full_TV)
    loss = -reduced_TV.gather(1, targets_T[:, None]).sum()
    return [loss, (full_TV.exp() * (full_TV - reduced_TV)).sum(), agreements]
