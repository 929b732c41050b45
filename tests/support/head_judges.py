"""A head's logits by code that is not ours. The model takes `tokens`, and then the head each of `drafted`."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support import llama_cpp
from tests.support.checkpoints import SIZES, save_model
from tests.support.families import GEMMA4


def transformers_drafts(folder, tokens, drafted):
    """The head has no cache here. It runs on the whole text for each draft."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    head = (_nemotron_head if model.config.model_type == "nemotron_h" else _qwen_head)(model, folder)
    _, hidden = _with_hidden(model.model, lambda: model.model(torch.tensor([tokens]), use_cache=False)[0])
    previous, logits = F.pad(hidden, (0, 0, 1, 0)), []
    for count in range(len(drafted)):
        last, hidden = head(torch.tensor([tokens + drafted[: count + 1]]), previous)
        previous = torch.cat([previous, hidden[:, -1:]], 1)
        logits.append(model.lm_head(last[0, -1]))
    return torch.stack(logits).detach().numpy()


def _with_hidden(owner, run):
    """What `run` gives, and the hidden state: Qwen4's streams before their last mixer, and else the same."""
    streams = []
    if mixer := getattr(owner, "hyper_connection_mixer", None):
        mixer.register_forward_pre_hook(lambda _, arguments: streams.extend(arguments))
    result = run()
    return result, streams[0] if streams else result


def _qwen_head(model, folder):
    from transformers.modeling_layers import MtpModel

    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, model.config.layer_types[-1:]
    head = MtpModel.from_pretrained(model)

    def run(tokens, previous):
        positions = torch.arange(tokens.shape[1])[None]
        return _with_hidden(head.layers[0], lambda: head.forward_layer(0, previous, positions, None, tokens))

    return run


def _nemotron_head(model, folder):
    """transformers has no head for it, but its two layers and their norm are a small model of the family."""
    weights = load_file(folder / "model.safetensors")
    own = {
        name.replace("mtp.", "backbone."): each for name, each in weights.items() if name.startswith("mtp.")
    }
    own["backbone.norm_f.weight"] = own.pop("backbone.layers.1.final_layernorm.weight")
    enorm, hnorm, matrix = (
        own.pop(f"backbone.layers.0.{name}.weight") for name in ("enorm", "hnorm", "eh_proj")
    )
    config = type(model.config)(**model.config.to_dict() | {"layers_block_type": ["full_attention", "moe"]})
    own |= {name: each for name, each in weights.items() if "layers" not in name and "norm" not in name}
    layers = type(model).from_pretrained(None, config=config, state_dict=own).model

    def run(tokens, previous):
        parts = (model.get_input_embeddings()(tokens), enorm), (previous, hnorm)
        both = torch.cat(
            [F.rms_norm(x, norm.shape, norm, config.layer_norm_epsilon) for x, norm in parts], -1
        )
        return [layers(inputs_embeds=both @ matrix.T, use_cache=False)[0]] * 2

    return run


def save_assistant(folder, **changes):
    """For the case `gemma4`."""
    from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    text = (
        SIZES
        | GEMMA4
        | {"hidden_size": 32, "layer_types": kinds, "num_hidden_layers": 3, "rms_norm_eps": 1e-3}
    )
    text |= {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    }
    torch.manual_seed(1)
    text |= {"model_type": "gemma4_text"} | changes
    config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=SIZES["hidden_size"])
    return save_model(folder, Gemma4AssistantForCausalLM(config))


def assistant_drafts(folder, assistant_folder, tokens, drafted):
    """As transformers' generator calls the assistant, with the keys that a window's cache keeps."""
    from transformers import AutoModelForCausalLM, Gemma4AssistantForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    assistant = Gemma4AssistantForCausalLM.from_pretrained(assistant_folder, dtype=torch.float32)
    outputs = model.model(torch.tensor([tokens]), return_shared_kv_states=True)
    hidden, shared, logits = outputs.last_hidden_state[:, -1:], dict(outputs.shared_kv_states), []
    kept = model.config.sliding_window - 1
    shared["sliding_attention"] = tuple(each[:, :, -kept:] for each in shared["sliding_attention"])
    for token in drafted:
        both = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
        result = assistant(
            inputs_embeds=both, position_ids=torch.tensor([[len(tokens)]]), shared_kv_states=shared
        )
        hidden = result.last_hidden_state
        logits.append(result.logits[0, 0])
    return torch.stack(logits).detach().numpy()


def llama_cpp_drafts(gguf, tokens, drafted):
    """By llama-cpp-python, with one context for the model and one for its head."""
    llama = llama_cpp.binding()
    loading = llama.llama_model_default_params()
    loading.load_mtp = True
    model = llama.llama_model_load_from_file(bytes(gguf), loading)
    width, vocab = llama.llama_model_n_embd_out(model), SIZES["vocab_size"]

    def context(kind):
        options = llama.llama_context_default_params()
        options.ctx_type, options.n_ctx, options.n_threads, options.n_threads_batch = kind, 256, 1, 1
        options.type_k = options.type_v = options.flash_attn_type = 0
        made = llama.llama_init_from_model(model, options)
        llama.llama_set_embeddings_nextn(made, True, False)
        return made

    def step(context, token, position, previous=None):
        batch = llama.llama_batch_ext_init(context)
        llama.llama_batch_ext_add_token(batch, 0, token)
        llama.llama_batch_ext_set_pos(batch, 0, (ctypes.c_int32 * 4)(*[position] * 4))
        llama.llama_batch_ext_set_output_logits(batch, 0, True)
        if previous is not None:
            floats = previous.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            assert llama.llama_batch_ext_set_embd_state(batch, 0, llama.llama_embd(floats, 1, width))
        assert llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        llama.llama_batch_ext_free(batch)
        results = (llama.llama_get_embeddings_nextn(context), width), (llama.llama_get_logits(context), vocab)
        return [np.ctypeslib.as_array(pointer, (count,)).copy() for pointer, count in results]

    main, head = context(llama.LLAMA_CONTEXT_TYPE_DEFAULT), context(llama.LLAMA_CONTEXT_TYPE_MTP)
    hidden, logits = np.zeros(width, np.float32), []
    for position, token in enumerate(tokens):
        step(head, token, position, hidden)
        hidden, _ = step(main, token, position)
    for position, token in enumerate(drafted, len(tokens)):
        hidden, own = step(head, token, position, hidden)
        logits.append(own)
    for each in (head, main):
        llama.llama_free(each)
    llama.llama_model_free(model)
    return np.stack(logits)
