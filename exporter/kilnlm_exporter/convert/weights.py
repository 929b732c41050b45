"""A checkpoint's weights as GGUF holds them: their names, the order of their rows, and their types."""

import math
import re
from pathlib import Path

import numpy as np

from kilnlm_exporter.convert import checkpoint
from kilnlm_exporter.convert.checkpoint import StoredTensor
from kilnlm_exporter.convert.description import Description
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.architectures import read_blueprint
from kilnlm_exporter.models.problems import refusal, shape_problems
from kilnlm_exporter.models.weights import Shapes, Survey
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.tensors import Weight, quantize, row_blocks

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
# Old checkpoints saved what rope_theta implies. No text passes through a vision model.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")


class ConvertedWeights:
    """A source of tensors. With no `type`, matrices are F16 if the checkpoint's are, and else BF16."""

    def __init__(self, model: str | Path, folder: Path, description: Description, type: str | None) -> None:
        self._settings, problems = description.settings, list[str]()
        stored, self._vectors = self._renamed(folder, problems), self._settings.vectors()
        if dtypes := {tensor.dtype for tensor in stored.values()} - set(checkpoint.DTYPES):
            raise refusal(model, [f"it has weights of the type {', '.join(sorted(dtypes))}"])
        if self._settings.tie_word_embeddings:
            _tie(stored)
        blueprint = read_blueprint(description.metadata, self._settings.vocab_size, problems, stored)
        assert blueprint
        shapes = self._expected(blueprint.survey, stored)
        problems += shape_problems({name: tensor.shape for name, tensor in stored.items()}, shapes, {})
        if problems:
            raise refusal(model, problems)
        self._stored, self._config = stored, blueprint.config
        self.type = type or ("F16" if stored[_EMBEDDING].dtype == "F16" else "BF16")
        self.shapes = shapes | {name: values.shape for name, values in self._vectors.items()}
        self.tensors = {name: self._tensor(name, shape) for name, shape in self.shapes.items()}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor = self.tensors[name]
        if name in self._vectors:
            return quantize(self._vectors[name][None], tensor.type)
        if len(self.shapes[name]) == 1:
            values = self._rows(name, 0, tensor.columns).reshape(1, -1).astype(np.float32)
            return quantize(self._settings.stored_vector(name, values), tensor.type)
        values = self._rows(name, start, stop)
        if tensor.type == self._stored[name].dtype:
            return np.ascontiguousarray(values).view(np.uint8)
        values = values.astype(np.float32, order="C")
        if tensor.type == "F16" and np.abs(values).max() > np.finfo(np.float16).max:
            raise UsageError(f"{name} has values too large for f16. Convert with --type bf16.")
        return quantize(values, tensor.type)

    def _renamed(self, folder: Path, problems: list[str]) -> dict[str, StoredTensor]:
        renamed: dict[str, StoredTensor] = {}
        for name, tensor in checkpoint.stored_tensors(folder).items():
            if (
                not _UNUSED.search(name)
                and renamed.setdefault(self._settings.gguf_name(name), tensor) is not tensor
            ):
                problems.append(f"it holds {quoted(name)} under two names")
        return renamed

    def _expected(self, survey: Survey, stored: dict[str, StoredTensor]) -> Shapes:
        """Exactly what transformers loads. It would make up a missing tensor, and pass over any other."""
        shapes = {name: shape for name, shape in survey.required.items() if name not in self._vectors}
        if _OUTPUT in stored or not self._settings.tie_word_embeddings:
            shapes[_OUTPUT] = survey.optional[_OUTPUT]
        biases = tuple(f".{name}.bias" for name in self._settings.biased())
        return shapes | {name: shape for name, shape in survey.optional.items() if name.endswith(biases)}

    def _rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if self._config.pairing == "halves" or not re.search(r"\.attn_[qk]\.", name):
            return self._stored[name].read(start, stop)
        # transformers always rotates the two halves of a head together.
        size = self._config.head_size
        first, last = start // size * size, -(-stop // size) * size
        halves = self._stored[name].read(first, last).reshape((last - first) // size, 2, size // 2, -1)
        return halves.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        type = self.type
        if len(shape) == 1:
            type = "F32"
        elif type.startswith("Q") and shape[-1] % 32:
            type = "F16"
        elif type == "Q4_0" and name == (_OUTPUT if _OUTPUT in self._stored else _EMBEDDING):
            type = "Q8_0"  # the logits suffer most from rounding, so llama-quantize spares them too
        return Weight(name, math.prod(shape[:-1]), shape[-1], type)


def _tie(stored: dict[str, StoredTensor]) -> None:
    """As in transformers, either matrix stands for both, unless both are there and differ."""
    if _OUTPUT in stored and (_EMBEDDING not in stored or _equal(stored[_EMBEDDING], stored[_OUTPUT])):
        stored.setdefault(_EMBEDDING, stored.pop(_OUTPUT))


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    if a.shape != b.shape or len(a.shape) != 2 or 0 in a.shape:
        return False
    blocks = row_blocks(Weight("", *a.shape, a.dtype))
    return all(
        (a.read(*rows).astype(np.float32) == b.read(*rows).astype(np.float32)).all() for rows in blocks
    )
