"""One file for each family: its forward pass, GGUF keys, tensor names and checkpoints."""

from kilnlm_exporter.models.families import gemma3, granite, llama, mistral3, phi3, qwen2, qwen3, smollm3
from kilnlm_exporter.models.family import Family

# By `general.architecture`.
FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "smollm3": smollm3.SmolLM3,
    "gemma3": gemma3.Gemma3,
    "granite": granite.Granite,
    "phi3": phi3.Phi3,
    "mistral3": mistral3.Mistral3,
}
