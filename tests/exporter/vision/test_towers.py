"""Compiled towers, and the decoders that take their rows, against transformers and llama.cpp."""

import base64
import json
import re
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageDraw

import kilnlm
from kilnlm_exporter.convert.hub_names import choose_projector
from kilnlm_exporter.convert.sources import find_projector, resolve_model
from kilnlm_exporter.convert.to_gguf import checkpoint_folder
from kilnlm_exporter.convert.towers import convert_tower
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.verify.checks import verify
from kilnlm_exporter.verify.tower import reference_rows, sample_span
from kilnlm_exporter.vision.tower import read_tower
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from kilnlm_runtime.images.attachments import image_part
from kilnlm_toolchain.benchmark.llama_cpp_images import LlamaCppImages
from kilnlm_toolchain.benchmark.seeing import asking, texts_around
from tests.support import llama_cpp, llama_cpp_source, smolvlm, stand_in_hub
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.families import TOLERANCE
from tests.support.needs import require
from tests.support.smolvlm import SMOLVLM
from tests.support.towers import (
    CASES,
    MESSAGES,
    SPARSE_CASES,
    by_transformers,
    contents,
    encoded,
    picture,
    prompt_of,
    save_seeing,
    written,
)

ALL = [
    name if name == "idefics3" else pytest.param(name, marks=pytest.mark.large)
    for name in CASES | SPARSE_CASES
]
ROWS = 2e-5  # as a share of their deviation; the largest error is 4e-6


def rows_of(projector, folder):
    tower = read_tower(projector, GGUFFile(resolve_model(folder)))
    return reference_rows(tower.ops, tower.source, sample_span(tower.images))


@pytest.mark.parametrize("name", ALL)
def test_rows_and_logits_are_transformers(tiny_seeing, name):
    folder = tiny_seeing(name)
    with kilnlm.load(folder / "bundle") as model:
        tokens, spans = prompt_of(model)
        rows, logits = by_transformers(folder, tokens, spans)
        found = np.concatenate([model.batcher.tower.encode(span) for span in spans])
        assert np.abs(found - rows).max() < ROWS * rows.std()
        assert np.abs(model.logits(tokens, images=spans) - logits).max() < TOLERANCE
        answer = model.chat(MESSAGES, 12, temperature=0, ignore_eos=True).tokens
        later = by_transformers(folder, tokens + answer[:-1], spans)[1][len(tokens) - 1 :]
        assert answer == later.argmax(1).tolist()


@pytest.mark.parametrize("name", ALL[:3])
def test_an_image_is_known_by_its_content(tiny_seeing, name):
    def ask(image, question, format="PNG", **options):
        parts = [image_part(encoded(image, format)), {"type": "text", "text": question}]
        return model.chat([{"role": "user", "content": parts}], 6, temperature=0, **options)

    with kilnlm.load(tiny_seeing(name) / "bundle") as model:
        one, other, question = picture(64, 64, 1), picture(64, 64, 2), "WHAT IS THIS, IN A FEW WORDS?"
        first = ask(one, question)
        again, changed = ask(one, question + " WHY?", "BMP"), ask(other, question)
        assert again.timings.cached_tokens >= first.timings.prompt_tokens - len(question) - 14
        assert changed.prompt_tokens == first.prompt_tokens and changed.timings.cached_tokens < 12
        assert changed.tokens == ask(other, question, reuse_prefix=False).tokens != first.tokens


@pytest.mark.large
@pytest.mark.parametrize("name", list(CASES)[:4])
def test_llama_cpps_projector_is_the_same_tower(tiny_seeing, name, tmp_path):
    folder, theirs = shutil.copytree(tiny_seeing(name), tmp_path / name), tmp_path / "mmproj.gguf"
    if name == "gemma3":  # as Google's files have it, and llama.cpp needs it
        old, new = "vision_tower.", "vision_tower.vision_model."
        edit_weights(folder, lambda own: dict.fromkeys(own) | {n.replace(old, new): own[n] for n in own})
    script = llama_cpp_source.folder() / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--mmproj", "--outtype", "f32", "--outfile", theirs]
    subprocess.run(command, check=True, capture_output=True)
    wanted = rows_of(find_projector(folder, None), folder)
    assert np.abs(rows_of(theirs, folder) - wanted).max() < ROWS * wanted.std()


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "size"), [("qwen35", (56, 40)), ("gemma3", (48, 48)), ("gemma4-experts", (120, 84))]
)
def test_llama_cpp_gives_the_same_rows_and_logits(tiny_seeing, name, size):
    """With our projector's file, and an image that neither resizes."""
    llama_cpp.binding()
    folder, image = tiny_seeing(name), base64.b64decode(encoded(picture(*size)))
    files = resolve_model(folder), find_projector(folder, None)
    with kilnlm.load(folder / "bundle") as model, closing(LlamaCppImages(*files, 512, 1)) as peer:
        tokens, spans = prompt_of(model, asking(image, "WHAT?"))
        rows, (before, after) = model.batcher.tower.encode(spans[0]), texts_around(model, tokens)
        # It rounds to BF16, which gives up to 0.011 and 0.057.
        assert np.abs(peer.rows(image) - rows).max() < 0.02 * rows.std()
        assert np.abs(peer.prefill(before, image, after) - model.logits(tokens, images=spans)[-1]).max() < 0.1


@pytest.mark.large
@pytest.mark.parametrize("name", ["gemma3", "qwen35", "gemma4"])
def test_the_tower_in_ollamas_file(tiny_seeing, name, tmp_path, monkeypatch):
    """An imitation, by the list in Ollama's `llama/compat`."""
    folder = tiny_seeing(name)
    (metadata, arrays), (keys, tower) = (
        contents(resolve_model(folder)),
        contents(find_projector(folder, None)),
    )
    renames = {
        "gemma3": {"_embd": "_embedding", "post_ln": "post_layernorm", ".ln": ".layer_norm", "mm.": "mm.mm_"}
        | {"attn_out": "attn_output", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
        "qwen35": {"position_embd": "pos_embed", "patch_embd": "patch_embed", "post_ln": "merger.norm"}
        | {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2", ".ln": ".norm"}
        | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    }.get(name, {})
    if name == "qwen35":
        frames = np.stack([tower["v.patch_embd.weight"], tower.pop("v.patch_embd.weight.1")], 2)
        tower["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
        for fused in [each for each in tower if "qkv" in each]:
            tower |= zip((fused.replace("qkv", p) for p in "qkv"), np.split(tower.pop(fused), 3), strict=True)
    for old, new in renames.items():
        tower = {each.replace(old, new): values for each, values in tower.items()}
    metadata |= {key.replace("clip", name): keys[key] for key in keys if key.startswith("clip.vision.")}
    (manifest := tmp_path / "manifests/registry/library/seer/1b").parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:" + "a" * 64}
    manifest.write_text(json.dumps({"layers": [layer]}))
    blob = written(tmp_path / "blobs" / ("sha256-" + "a" * 64), metadata, arrays | tower)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert find_projector("seer:1b", None) == blob
    assert np.array_equal(rows_of(blob, folder), rows_of(find_projector(folder, None), folder))


def test_early_files_have_the_feed_forward_names_swapped(tiny_seeing, tmp_path):
    folder = tiny_seeing("idefics3")
    keys, arrays = contents(own := find_projector(folder, None))
    other = {"_up": "_down", "_down": "_up"}
    arrays = {re.sub("_up|_down", lambda found: other[found[0]], name): each for name, each in arrays.items()}
    assert np.array_equal(rows_of(written(tmp_path / "m.gguf", keys, arrays), folder), rows_of(own, folder))


@pytest.mark.parametrize(
    ("keys", "arrays", "words"),
    [
        ({"clip.projector_type": "pixtral"}, {}, "type 'pixtral' is not one of idefics3, "),
        ({"clip.projector_type": "gemma3"}, {}, "a gemma3 projector is for gemma3, and .* is llama"),
        ({}, {"mm.model.fc.weight": np.ones((32, 192))}, "rows of 32 floats, and .* takes 64"),
        ({"clip.vision.block_count": 3}, {}, "tensors are missing: 'v.blk.2"),
        ({"clip.vision.image_std": [0.0] * 3}, {}, "image_std"),
        ({"clip.vision.patch_size": 0}, {}, "patch_size is 0"),
        ({}, {"v.class_embd": np.ones(48)}, "does not use: 'v.class_embd'"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(tiny_seeing, tmp_path, keys, arrays, words):
    folder = tiny_seeing("idefics3")
    own = contents(find_projector(folder, None))
    with pytest.raises(UnsupportedModelError, match=words):
        kilnlm.export(
            folder, tmp_path / "b", mmproj=written(tmp_path / "m.gguf", own[0] | keys, own[1] | arrays)
        )
    assert not (tmp_path / "b").exists()


def test_another_model_and_another_file_are_refused(tiny_seeing, tiny_gguf, tmp_path):
    for mmproj, words in ((tiny_seeing("idefics3"), "lacks <fake_token"), (tiny_gguf, "not a projector")):
        with pytest.raises(UnsupportedModelError, match=words):
            kilnlm.export(tiny_gguf, tmp_path / "b", mmproj=mmproj)


def test_a_model_whose_own_tower_cannot_run_reads_text(tmp_path):
    folder = save_seeing(tmp_path, "idefics3")
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", {"vision_config": vision | {"hidden_act": "relu"}})
    with pytest.warns(UserWarning, match="will read only text.*activation is 'relu'"):
        assert find_projector(folder, None) is None


def test_which_of_a_repositorys_projectors():
    files = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-m-Q8_0.gguf", "big/mmproj-F32.gguf", "m.gguf"]
    wanted = {"m-Q4_K_M.gguf": 2, "m-BF16.gguf": 1, "big/m-Q8_0.gguf": 3, "other/m-F16.gguf": 1}
    assert {model: files.index(choose_projector(model, files)) for model in wanted} == wanted
    assert choose_projector("m.gguf", ["m.gguf"]) is None


@pytest.mark.large
def test_pulling_a_name_brings_its_projector(tiny_seeing, tmp_path, monkeypatch):
    folder = tiny_seeing("idefics3")
    ggufs = {"m-Q8_0.gguf": resolve_model(folder), "mmproj-F16.gguf": find_projector(folder, None)}
    checkpoint = {path.name: path for path in folder.iterdir() if path.suffix in (".json", ".safetensors")}
    repositories = {
        name: {"main": {file: path.read_bytes() for file, path in files.items()}}
        for name, files in (("owner/ggufs", ggufs), ("owner/checkpoint", checkpoint))
    }
    with stand_in_hub.serving(repositories) as endpoint:
        own = {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": tmp_path,
            "no_proxy": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }
        for name, value in (own | {"KILNLM_CACHE": tmp_path / "cache"}).items():
            monkeypatch.setenv(name, str(value))
        for arguments, sees in (
            (["owner/ggufs:Q8_0"], True),
            (["owner/checkpoint"], True),
            (["owner/ggufs:Q8_0", "--mmproj", "none"], False),
        ):
            command = [sys.executable, "-m", "kilnlm", "pull", f"m={arguments[0]}", *arguments[1:]]
            subprocess.run([*command, "--target", "cpu"], check=True, capture_output=True)
            (manifest,) = tmp_path.glob("cache/models/*/manifest.json")
            assert bool(json.loads(manifest.read_text()).get("vision")) == sees


@pytest.mark.large
def test_verify_and_bench_cover_the_tower(tiny_seeing, tmp_path):
    folder = tiny_seeing("idefics3")
    keys, arrays = contents(find_projector(folder, None))
    arrays["v.blk.1.ln2.bias"] += 0.001
    for type in ("f16", "q8_0"):  # each is rounded in its own way
        kilnlm.export(
            folder,
            tmp_path / type,
            graphs=["kv"],
            mmproj=convert_tower(folder, folder, tmp_path / f"{type}.gguf", type),
        )
        assert verify(tmp_path / type, tokens=8, long=0).passed
    for mmproj, passes in ((None, True), (written(tmp_path / "m.gguf", keys, arrays), False)):
        checks = verify(folder / "bundle", tokens=8, long=0, mmproj=mmproj).checks
        assert [check.passed for check in checks if check.name == "tower"] == [passes]
    picture(90, 90).save(tmp_path / "a.jpg")
    command = [
        sys.executable,
        "-m",
        "kilnlm",
        "bench",
        folder / "bundle",
        "--image",
        tmp_path / "a.jpg",
        "--json",
    ]
    found = json.loads(subprocess.run([*command, "--rounds", "1"], check=True, capture_output=True).stdout)
    assert (found["tiles"], found["patches"]) == (5, 320) and found["waits"]["kilnlm"]["seconds"] > 0


@pytest.mark.large
def test_trained_smolvlm_reads_a_sign_as_transformers_does(tmp_path):
    try:
        checkpoint_folder(SMOLVLM)
    except ModelFileError as error:
        require(False, f"a download: {error}")
    sign = Image.new("RGB", (640, 150), "yellow")
    ImageDraw.Draw(sign).text((40, 30), "HOT KILN 42", "black", font_size=90)
    image, question = base64.b64decode(encoded(sign)), "What does the sign say?"
    wanted = smolvlm.by_transformers(image, question, 12)
    with kilnlm.load(kilnlm.export(f"{SMOLVLM}:F16", tmp_path / "bundle", graphs=["kv"])) as model:
        answer = model.chat(asking(image, question), 12, temperature=0)
        assert answer.prompt_tokens == wanted.prompt and "kiln" in answer.text.lower()
        assert answer.tokens == [token for token in wanted.tokens if token not in model.tokenizer.end_tokens]
        tokens, spans = prompt_of(model, asking(image, "<image><fake_token_around_image>"))
        assert tokens.count(model.jobs.image_settings.placeholder) == len(wanted.rows)
        last = model.batcher.tower.encode(spans[-1])
    assert smolvlm.cosines(last, wanted.rows[-len(last) :]).min() > 0.9999  # 0.999995 on photographs
