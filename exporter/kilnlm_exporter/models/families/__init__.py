"""One file for each family: its forward pass, GGUF keys, tensor names and checkpoints."""

from kilnlm_exporter.models.families import (
    bert,
    gemma2,
    gemma3,
    gemma4,
    gemma4_assistant,
    gemma_embedding,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral3,
    nemotron_h,
    nomic_bert,
    phi3,
    qwen2,
    qwen3,
    qwen3_reranker,
    qwen3moe,
    qwen4,
    qwen35,
    smollm3,
)
from kilnlm_exporter.models.family import Family

# By `general.architecture`.
FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3moe": qwen3moe.Qwen3Moe,
    "qwen35": qwen35.Qwen35,
    "qwen35moe": qwen35.Qwen35Moe,
    "qwen4exp": qwen4.Qwen4,
    "smollm3": smollm3.SmolLM3,
    "gemma2": gemma2.Gemma2,
    "gemma3": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "lfm2": lfm2.Lfm2,
    "lfm2moe": lfm2.Lfm2Moe,
    "nemotron_h": nemotron_h.NemotronH,
    "nemotron_h_moe": nemotron_h.NemotronHMoe,
    "phi3": phi3.Phi3,
    "mistral3": mistral3.Mistral3,
    "gpt-oss": gpt_oss.GptOss,
    "bert": bert.Bert,
    "nomic-bert": nomic_bert.NomicBert,
    "gemma-embedding": gemma_embedding.GemmaEmbedding,
}
# Heads for drafts that are models of their own. Each names the architecture that it `serves`.
ASSISTANTS = {"gemma4-assistant": gemma4_assistant.Gemma4Assistant}
# Each takes the place of a decoder's family, in a file whose pooling is that of a reranker.
RERANKERS: dict[str, type[Family]] = {"qwen3": qwen3_reranker.Qwen3Reranker}
