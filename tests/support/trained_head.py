"""A tiny Qwen3.5 and its head for drafts, trained together with transformers' modules to know STORY by heart.

The story does not repeat itself, so only the head can draft it.
"""

import torch
import torch.nn.functional as F

from kilnlm_exporter.convert.to_gguf import convert
from tests.support.checkpoints import SIZES, edit_weights, save_tokenizer

# In capitals, so that each byte is a token. With fewer steps the head is wrong more often.
STORY = (
    "A POTTER LOADS HER KILN AT DUSK, AND FIRES IT SLOWLY TO 1280 DEGREES. BY MORNING THE GLAZE HAS MELTED; "
    "SHE WON'T OPEN UP UNTIL EVERY JUG IS QUITE COOL. TWELVE BOWLS COME OUT WHOLE, BUT SIX CRACK!"
)
PROMPT = STORY[:16]
_SHAPES = {
    **{"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1},
    **{"linear_num_value_heads": 2, "mtp_num_hidden_layers": 1, "initializer_range": 0.1},
}
_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
}


def write_trained_with_head(folder, steps=80):
    """Returns the GGUF, in F16. Greedy decoding goes on from PROMPT as the story does."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES | _SHAPES))
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head, tokens = MtpModel(model, 1), torch.tensor([list(STORY.encode())])
    optimiser = torch.optim.Adam({*model.parameters(), *head.parameters()}, 6e-3)
    for _ in range(steps):
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        loss = F.cross_entropy(model.lm_head(hidden[0]), tokens[0, 1:])
        for _ in range(2):  # the second time on its own hidden states, as in a draft
            previous = F.pad(hidden, (0, 0, 1, -1))
            positions = torch.arange(hidden.shape[1])[None]
            hidden = head.forward_layer(0, previous, positions, None, input_ids=tokens[:, :-1])
            loss = loss + 0.3 * F.cross_entropy(model.lm_head(hidden[0]), tokens[0, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    edit_weights(folder, lambda _: {_name(key): each for key, each in head.layers[0].state_dict().items()})
    return convert(folder, folder / "trained.gguf", "f16")


def _name(key):
    module, rest = key.split(".", 1)
    return f"mtp.{_NAMES.get(module, 'layers.0')}.{rest}"
