"""Tiny checkpoints that see, one for each kind of tower, and what transformers makes of images with them."""

import base64
import io
import json

import numpy as np
import tokenizers
import torch
from PIL import Image

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_runtime.generation.options import ChatOptions
from kilnlm_runtime.images.attachments import image_part
from kilnlm_runtime.images.settings import MARKS
from kilnlm_toolchain.ir.tensors import Weight, read_floats
from tests.support.checkpoints import SIZES, VOCAB, edit_json, edit_weights, save_model
from tests.support.families import CASES as DECODERS
from tests.support.presets import synthetic_vocabulary

_ROWS = 320  # of the embeddings: the usual tokens, then the marks
_LAYERS = {"hidden_size": 48, "intermediate_size": 80}
_SIGLIP = _LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 6}
_GEMMA4 = _LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_GEMMA4 |= {"head_dim": 24, "patch_size": 4, "position_embedding_size": 256}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_GEMMA4_PROCESSOR = "Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70}
# Its kind; the model's type and settings; the decoder's; the tower's; the processor's class and settings.
CASES = {
    "idefics3": (
        "idefics3",
        ("idefics3", {"scale_factor": 2}),
        {"model_type": "llama"},
        _SIGLIP | {"image_size": 48},
        (
            "Idefics3ImageProcessorPil",
            _COLOURS | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}},
        ),
    ),
    "qwen35": (
        "qwen3vl_merger",
        ("qwen3_5", {}),
        DECODERS["qwen35"][1] | {"mtp_num_hidden_layers": 0},
        _LAYERS
        | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 36},
        (
            "Qwen2VLImageProcessorPil",
            _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 3200}},
        ),
    ),
    "gemma3": (
        "gemma3",
        ("gemma3", {"mm_tokens_per_image": 16}),
        DECODERS["gemma3"][1] | {"sliding_window": 24},
        _SIGLIP | {"image_size": 48, "vision_use_head": False},
        ("Gemma3ImageProcessorPil", _COLOURS | {"size": {"height": 48, "width": 48}, "image_seq_length": 16}),
    ),
    "gemma4": (
        "gemma4v",
        ("gemma4", {}),
        DECODERS["gemma4"][1] | {"vocab_size_per_layer_input": _ROWS},
        _GEMMA4 | {"use_clipped_linears": True},
        _GEMMA4_PROCESSOR,
    ),
    "gemma4-experts": (
        "gemma4v",
        ("gemma4", {}),
        DECODERS["gemma4-experts"][1] | {"use_bidirectional_attention": "vision", "sliding_window": 80},
        _GEMMA4 | {"standardize": True},
        _GEMMA4_PROCESSOR,
    ),
}
_, _, _, _QWEN_TOWER, _QWEN_PROCESSOR = CASES["qwen35"]
# Its n-grams see the placeholder, and its indexer turns with the image's grid.
SPARSE_CASES = {
    "qwen4exp": (
        "qwen3vl_merger",
        ("qwen4_exp", {}),
        DECODERS["qwen4exp"][1] | {"mtp_num_hidden_layers": 0},
        _QWEN_TOWER | {"out_hidden_size": 128},
        _QWEN_PROCESSOR,
    )
}


def save_seeing(folder, name):
    """Weights are exact in BF16, so converting loses nothing."""
    import transformers

    kind, (model_type, outer), text, vision, (processor, settings) = (CASES | SPARSE_CASES)[name]
    marks = list(dict.fromkeys([*MARKS[kind], "<soft>", "<global-img>", "<row_1_col_1>"]))
    ids = {mark: VOCAB + index for index, mark in enumerate(marks)}
    text = SIZES | text | {"vocab_size": _ROWS, "pad_token_id": ids.get("<pad>")}
    slot = ids["<soft>" if "<pad>" in ids else MARKS[kind].placeholder]
    outer = outer | {"image_token_index" if kind == "gemma3" else "image_token_id": slot}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **outer)
    save_model(folder, transformers.AutoModelForImageTextToText.from_config(config))
    edit_weights(folder, _buffers)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *marks])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = synthetic_vocabulary(VOCAB)["tokenizer.chat_template"]
    edit_json(folder / "tokenizer_config.json", {"chat_template": template})
    getattr(transformers, processor)(**settings).save_pretrained(folder)
    return folder


def _buffers(weights):
    """Bounds that bite, and a standardisation that is far from neutral."""
    values = {"input_min": -1.5, "input_max": 2.0, "output_min": -2.5, "output_max": 2.0}
    values |= {"std_bias": 0.0, "std_scale": 1.0}
    return {
        name: (values[end] + 0.3 * torch.randn_like(weight)).bfloat16().float()
        for name, weight in weights.items()
        if (end := name.rpartition(".")[2]) in values
    }


class _Held:
    def __init__(self, arrays):
        self.arrays = {name: np.ascontiguousarray(each, np.float32) for name, each in arrays.items()}
        self.tensors = {n: Weight(n, a.size // a.shape[-1], a.shape[-1], "F32") for n, a in arrays.items()}

    def read(self, name, start, stop):
        return self.arrays[name].reshape(self.tensors[name].rows, -1)[start:stop].view(np.uint8)


def contents(path):
    file = GGUFFile(path)
    return dict(file.metadata), {name: read_floats(file, name).reshape(s) for name, s in file.shapes.items()}


def written(path, metadata, arrays):
    """In F32."""
    write_gguf(path, metadata, _Held(arrays), shapes={name: each.shape for name, each in arrays.items()})
    return path


def picture(width, height, seed=0):
    """Smooth blots, no two alike."""
    blots = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()


PICTURES = [picture(100, 45), picture(30, 52, 1)]
MESSAGES = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "SEE "},
            image_part(encoded(PICTURES[0]), "image/png"),
            {"type": "text", "text": " AND "},
            image_part(encoded(PICTURES[1]), "image/png"),
            {"type": "text", "text": " THEN TELL THEM APART."},
        ],
    }
]


def prompt_of(model, messages=MESSAGES):
    """Its tokens, and its spans."""
    turn = model.jobs.turn(messages, ChatOptions())
    return turn.tokens, turn.images


def processor_of(folder):
    import transformers

    name = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    return getattr(transformers, name.removesuffix("Pil") + "Pil").from_pretrained(folder)


def by_transformers(folder, tokens, spans, pictures=PICTURES):
    """The rows of all spans, and the logits, from transformers' own pixels."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = dict(processor_of(folder)(pictures, return_tensors="pt"))
    for unused in ("num_crops", "num_soft_tokens_per_image"):
        inputs.pop(unused, None)
    ids, seen = torch.tensor([tokens]), torch.zeros(1, len(tokens), dtype=torch.long)
    for span in spans:
        ids[0, span.start : span.end], seen[0, span.start : span.end] = model.config.image_token_id, 1
    kinds = {"idefics3": {}, "gemma3": {"token_type_ids": seen}}.get(
        model.config.model_type, {"mm_token_type_ids": seen}
    )
    with torch.no_grad():
        rows = model.model.get_image_features(**inputs).pooler_output
        logits = model(input_ids=ids, use_cache=False, **inputs, **kinds).logits[0]
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in rows]).numpy(), logits.numpy()
