"""Qwen3-Reranker: Qwen3 is asked whether a document fits a query, and its odds for "yes" are the score."""

from typing import Any

import msgspec
import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.config import RANK
from kilnlm_exporter.models.encoder import SCORER, Encoder
from kilnlm_exporter.models.families.qwen3 import Qwen3, Qwen3Config
from kilnlm_exporter.models.hf_config import Keys
from kilnlm_exporter.models.hf_tensors import Tensors, held
from kilnlm_exporter.models.layers import Run
from kilnlm_exporter.models.weights import Derived
from kilnlm_toolchain.ir.step import Activation, Linear, Pool, Project

ANSWERS = ("yes", "no")
TEMPLATE_KEY = "tokenizer.chat_template.rerank"
# The prompt that the model was trained on.
_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Qwen3RerankerConfig(Qwen3Config, kw_only=True):
    known_by = "qwen3[-_ ]reranker"
    answer_words = ANSWERS

    answers: tuple[int | None, ...] = ()  # the ids of `ANSWERS`, which are not in config.json

    def keys(self, problems: list[str]) -> Keys:
        if None in self.answers:
            problems.append(f"its vocabulary lacks a reranker's answers, {' and '.join(ANSWERS)}")
        return super().keys(problems) | {"pooling_type": RANK, "classifier.output_labels": list(ANSWERS)}

    def metadata(self) -> Keys:
        return {TEMPLATE_KEY: _TEMPLATE}

    def arrange(self, tensors: Tensors) -> None:
        output = tensors.pop("output.weight", None) or tensors["token_embd.weight"]
        ids: Any = self.answers
        tensors[SCORER] = held(np.concatenate([output.read(token, token + 1) for token in ids]))


class Qwen3Reranker(Encoder, Qwen3):
    checkpoints = (Qwen3RerankerConfig,)
    causal = True

    def lacks(self, file: GGUFFile) -> str | None:
        template = file.metadata.get(TEMPLATE_KEY)
        if not isinstance(template, str) or not 0 <= template.find("{query}") < template.find("{document}"):
            return f"it has no prompt with a query and then a document ({TEMPLATE_KEY})"
        return None

    def score(self, run: Run, x: Activation) -> None:
        odds = Derived("cls.odds", (len(ANSWERS), self.width), SCORER, lambda rows: rows[0] - rows[1])
        linear = Linear(msgspec.structs.replace(run.weights.derive(odds), columns=self.width))
        run.apply(Project(x=run.apply(Pool(x=x, pooling="last")), linears=(linear,)))
