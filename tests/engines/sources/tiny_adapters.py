"""Trains LoRA adapters for a few steps on a tiny model with tied embeddings."""

import functools
import tempfile

import peft
import torch
from transformers import AutoModelForCausalLM

from tests.engines.local.tiny_engines import TOKENIZER
from tests.engines.sources.tiny_gguf import PROMPT, build_model

_BASE_DIRECTORY = tempfile.TemporaryDirectory(prefix="surecall-base-")


@functools.cache
def save_base_model():
    build_model("granite").save_pretrained(_BASE_DIRECTORY.name)
    TOKENIZER.hf_tokenizer.save_pretrained(_BASE_DIRECTORY.name)
    return _BASE_DIRECTORY.name


def train_model(model, token_ids=None, learning_rate=0.03, step_count=4):
    input_ids = torch.tensor([token_ids or TOKENIZER.encode(f"{PROMPT} Paris, on the Seine.")])
    optimizer = torch.optim.Adam(
        [parameter for parameter in model.parameters() if parameter.requires_grad], learning_rate
    )
    for _ in range(step_count):
        model.train()(input_ids=input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def train_adapter(base_directory=None, vocab_size=None, target_modules="all-linear", **lora_kwargs):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base_directory or save_base_model())
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=target_modules, **lora_kwargs)
    return train_model(peft.get_peft_model(model, config))
