"""Trained SmolVLM in transformers, with its own processor and template."""

import io
from typing import NamedTuple

import numpy as np

from kilnlm_exporter.convert.to_gguf import checkpoint_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Answer(NamedTuple):
    prompt: list[int]
    rows: np.ndarray
    tokens: list[int]  # greedy
    logits: np.ndarray  # from which each was chosen


def by_transformers(image: bytes, question: str, max_tokens: int) -> Answer:
    import torch
    import transformers
    from PIL import Image

    folder = checkpoint_folder(SMOLVLM)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(image))], return_tensors="pt")
    rows = []
    model.model.connector.register_forward_hook(lambda _, __, made: rows.append(made.flatten(0, 1)))
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(**inputs, max_new_tokens=max_tokens, **options)
    prompt, logits = inputs["input_ids"][0].tolist(), torch.cat(found.logits).numpy()
    return Answer(prompt, rows[0].numpy(), logits.argmax(1).tolist(), logits)


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
