"""A sentence encoder, as a baseline and as a judge."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from prism.compute.runtime import by_length

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def encoded(name: str, texts: list[str]) -> np.ndarray:
    """Unit vectors by mean pooling, as sentence-transformers makes them for MiniLM."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    vectors = torch.zeros(len(texts), model.config.hidden_size)
    for numbers in by_length(np.array([len(text) // 4 + 1 for text in texts]), model.device):
        some = [texts[number] for number in numbers]
        given = tokenizer(some, padding=True, truncation=True, return_tensors="pt")
        states = model(**given).last_hidden_state * given["attention_mask"][..., None]
        vectors[numbers] = F.normalize(states.sum(1), dim=-1)
    return vectors.numpy()
