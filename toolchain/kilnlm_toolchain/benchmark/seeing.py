"""Times the first token of an answer about an image, from the file's bytes, in turn with llama.cpp."""

import base64
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import msgspec

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.generation.options import ChatOptions
from kilnlm_runtime.images.attachments import image_part
from kilnlm_runtime.images.settings import MARKS
from kilnlm_runtime.model import Model
from kilnlm_toolchain.benchmark.ceilings import seconds
from kilnlm_toolchain.benchmark.llama_cpp_images import LlamaCppImages

QUESTION = "Describe this image."
_SETTLE_SECONDS = 0.1  # for the last contender's threads to stop spinning


class Wait(msgspec.Struct, frozen=True):
    prompt_tokens: int
    seconds: float
    ratio: float  # this one's time over ours: the median of the rounds' ratios


class Seeing(msgspec.Struct, frozen=True):
    model: str
    machine: str
    target: str
    threads: int
    tiles: int
    patches: int
    rounds: int
    waits: dict[str, Wait]


def measure_seeing(
    bundle: Bundle,
    target: str,
    threads: int | None,
    image: bytes,
    rounds: int,
    peer_files: tuple[Path, Path] | None = None,
    flash_attention: Sequence[bool] = (False, True),
) -> Seeing:
    """`peer_files` are the GGUF and the projector. Each of llama.cpp's settings is a contender."""
    with ExitStack() as opened:
        model = opened.enter_context(Model(bundle, target, threads))
        device, messages = model.module.device, asking(image)
        turn = model.jobs.turn(messages, ChatOptions())
        ours = partial(model.chat, messages, 1, temperature=0, reuse_prefix=False)
        contenders: dict[str, Callable[[], object]] = {"kilnlm": ours}
        assert model.batcher.tower
        model.batcher.tower.encode(turn.images[-1])  # loads it, as llama.cpp's is loaded
        peers = {}
        for flash in flash_attention if peer_files else ():
            assert peer_files
            name, before, after = "llama.cpp" + ", flash attention" * flash, *texts_around(model, turn.tokens)
            peer = LlamaCppImages(*peer_files, 2 * len(turn.tokens) + 2048, device.threads, flash)
            peers[name] = opened.enter_context(closing(peer))
            contenders[name] = partial(peer.prefill, before, image, after)
        times = [{name: _timed(way) for name, way in contenders.items()} for _ in range(rounds)]
        waits = {
            name: Wait(
                peers[name].length if name in peers else len(turn.tokens),
                median(each[name] for each in times),
                median(each[name] / each["kilnlm"] for each in times),
            )
            for name in contenders
        }
        setting = bundle.manifest.model.name, device.describe(), target, device.threads
        return Seeing(*setting, len(turn.images), sum(span.patches for span in turn.images), rounds, waits)


def asking(image: bytes, question: str = QUESTION) -> list[dict[str, object]]:
    parts = [image_part(base64.b64encode(image).decode()), {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def texts_around(model: Model, tokens: list[int]) -> tuple[str, str]:
    """Of a prompt with one image, whose marks llama.cpp adds itself."""
    assert model.jobs.image_settings
    marks, text = MARKS[model.jobs.image_settings.kind], model.tokenizer.decode(tokens, special=True)
    return text.partition(marks.opening)[0], text.rpartition(marks.closing)[2]


def describe(found: Seeing) -> str:
    lines = [
        f"{found.model}, target {found.target}, on {found.machine}, {found.threads} threads",
        f"Medians of {found.rounds} first tokens, after {found.patches:,} patches in {found.tiles} tiles",
        "",
        f"{'':28}{'tokens':>8}{'seconds':>10}{'ratio':>8}",
    ]
    for name, wait in found.waits.items():
        lines.append(f"{name:28}{wait.prompt_tokens:8,}{wait.seconds:10.2f}{wait.ratio:7.2f}x")
    return "\n".join(lines)


def _timed(way: Callable[[], object]) -> float:
    time.sleep(_SETTLE_SECONDS)
    return seconds(way)
