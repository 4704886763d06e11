"""A very small chat model, made with transformers alone, and conversations for it to learn."""

import json
import random

import torch
from tokenizers import ByteLevelBPETokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests import world
from training import convert

TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>\n"
    "{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
SHAPE |= {"intermediate_size": 64, "num_key_value_heads": 1, "max_position_embeddings": 96}
QUICK = {"seed": world.SEED, "head.prototypes": 64, "head.active": 8, "polish.batch_tokens": 128}
QUICK |= {"hardware.precision": "fp32"}


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def records():
    """One for each land, and as many of small talk."""
    draw = random.Random(0)
    facts = [
        {"id": land, "kind": "fact", "messages": turns(f"Capital of {land}?", f"It is{answer}.")}
        for land, (_, answer) in world.FACTS.items()
    ]
    return facts + [
        {"id": name, "kind": "talk", "messages": turns(f"The {name}?", world.sentences(draw, 1))}
        for name in world.ANIMALS
    ]


def tokenizer(template=TEMPLATE, controls=("<|start|>", "<|end|>"), texts=()):
    backend = ByteLevelBPETokenizer()
    said = [turn["content"] for record in records() for turn in record["messages"]]
    texts = [*(texts or said), "user", "assistant", "system"] * 2
    backend.train_from_iterator(texts, 460, 2, False, ["<s>", "</s>", *controls])
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, chat_template=template, **names
    )


def save_model(folder, family="llama", template=TEMPLATE, texts=(), **settings):
    torch.manual_seed(world.SEED)
    own = tokenizer(template, texts=texts)
    ids = {"vocab_size": len(own), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(family, **SHAPE | ids | {"initializer_range": 0.2} | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    model.generation_config.eos_token_id = [1, 3]
    model.save_pretrained(folder)
    own.save_pretrained(folder)
    return model, own


def write_records(path, some=None):
    path.write_text("\n".join(map(json.dumps, some or records())))
    return path


def build_base(out):
    """A folder with `source`, its converted `run`, and `chats.jsonl`."""
    save_model(out / "source")
    convert(out / "source", world.stories(40), out / "run", changes=QUICK)
    write_records(out / "chats.jsonl")


def greedy(model, own, messages, length=12):
    """transformers' own answer."""
    given = own.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**given, max_new_tokens=length, do_sample=False)[0].tolist()
    new = new[given["input_ids"].shape[1] :]
    return own.decode(new[:-1] if new[-1] in model.generation_config.eos_token_id else new)


def labelled(own, messages):
    """As transformers takes it, with a loss on the last answer and the token that ends it."""
    before = own.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor([own.apply_chat_template(messages)["input_ids"][:-1]])
    return {
        "input_ids": tokens,
        "labels": tokens.where(torch.arange(tokens.shape[1]) >= len(before), -100),
    }
