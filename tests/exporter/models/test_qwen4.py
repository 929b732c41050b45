"""What is particular to Qwen4: its kinds of checkpoint, its indexer's keys, and its table of n-grams."""

import subprocess
import sys
from types import SimpleNamespace

import gguf
import msgspec
import numpy as np
import pytest
import torch

import kilnlm
from kilnlm_exporter.bundling.precision import StoredSource
from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.writer import Uint64s, write_gguf
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.checks import verify
from kilnlm_exporter.verify.inspect_gguf import inspect_gguf
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle.state import Detail
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.ir.tensors import Weight, dequantize, quantize, read_floats
from tests.support.checkpoints import TOKENS, edit_weights, save_checkpoint, transformers_logits
from tests.support.families import QWEN4, QWEN4_DENSE, TOLERANCE
from tests.support.presets import write_hollow
from tests.support.tiny_models import tiny_qwen4, write_tiny_qwen4

TABLE = "per_layer_token_embd.weight"


def logits(path, tokens=TOKENS):
    model = open_model(path)
    return Reference(model.config, model.source).logits(tokens)


def rewritten(path, keys=(), tensors=()):
    """`tensors` gives each a type and its bytes."""
    file, tensors = GGUFFile(path), dict(tensors)
    changed = {name: Weight(name, *shape, type) for name, (type, shape, _) in tensors.items()}
    source = SimpleNamespace(
        tensors=file.tensors | changed,
        read=lambda name, *rows: (
            tensors[name][2][slice(*rows)] if name in tensors else file.read(name, *rows)
        ),
    )
    metadata = dict(file.metadata) | {f"qwen4exp.{key}": value for key, value in dict(keys).items()}
    metadata |= {key: Uint64s(value) for key, value in metadata.items() if key.endswith("multipliers")}
    shapes = {name: shape for name, shape in file.shapes.items() if name not in tensors}
    write_gguf(path.with_name("rewritten.gguf"), metadata, source, shapes=shapes)
    return path.with_name("rewritten.gguf")


@pytest.fixture
def tiny(tmp_path):
    return write_tiny_qwen4(tmp_path / "a.gguf", "f16", budget=16)


@pytest.mark.large
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen4_text", QWEN4_DENSE),
        (
            "qwen4_moe_text",
            QWEN4 | {"ngram_size": 4, "ple_embed_dim": 48, "hc_count": 5, "eos_token_id": [79, 9]},
        ),
        (
            "qwen4_moe_text",
            QWEN4 | {"ple_layer_ids": None, "norm_topk_prob": False, "indexer_compress_ratio": 2},
        ),
    ],
)
def test_each_kind_of_checkpoint_converts_with_its_head(tmp_path, kind, config):
    folder = save_checkpoint(tmp_path, kind, **config)
    path, tokens = convert(folder, folder / "a.gguf"), TOKENS * 3
    assert np.abs(logits(path, tokens) - transformers_logits(folder, tokens)).max() < TOLERANCE
    assert open_model(path).config.variant.drafts


@pytest.mark.large
def test_a_checkpoint_that_lacks_a_part_of_its_table_is_refused(tmp_path):
    for ending in ("shard_1.weight", "shard_3.weight", "layer_multipliers"):
        folder = save_checkpoint(tmp_path / ending, "qwen4_exp_text", **QWEN4)
        edit_weights(
            folder, lambda weights, end=ending: {name: None for name in weights if name.endswith(end)}
        )
        with pytest.raises(UnsupportedModelError, match=r"one is missing|the shape of 'per_layer"):
            convert(folder, folder / "a.gguf")


@pytest.mark.large
def test_an_images_rows_and_positions_reach_the_indexer_as_in_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    rope = QWEN4["rope_parameters"] | {"mrope_section": [5, 1, 2]}
    folder = save_checkpoint(tmp_path, "qwen4_moe_text", **QWEN4 | {"rope_parameters": rope})
    given = np.random.default_rng(0).normal(0, 0.2, (20, QWEN4["hidden_size"])).astype(np.float32)
    positions, details = (
        np.tile(np.arange(len(TOKENS)), (3, 1)),
        np.zeros((len(TOKENS), len(Detail) + 2), int),
    )
    positions[:, 10:30], positions[:, 30:] = 10 + np.indices((1, 4, 5)).reshape(3, -1), positions[:, 30:] - 15
    details[:, :3], details[10:30, Detail.GIVEN] = positions.T - np.arange(len(TOKENS))[:, None], range(1, 21)

    theirs, ids = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), torch.tensor([TOKENS])
    rows = theirs.get_input_embeddings()(ids)
    rows[0, 10:30] = torch.tensor(given)
    hidden = theirs.model(
        inputs_embeds=rows, position_ids=torch.tensor(positions[:, None]), ple_input_ids=ids
    )[0]
    model = open_model(convert(folder, folder / "a.gguf"), images=True)
    found = Reference(model.config, model.source).trace(TOKENS, details=details, given=given).logits
    assert np.abs(found - theirs.lm_head(hidden[0]).numpy()).max() < TOLERANCE


def test_attention_is_sparse_past_the_budget_even_if_every_ratio_is_zero(tiny):
    sparse, dense = logits(tiny), logits(rewritten(tiny, {"attention.indexer.top_k": 128}))
    assert np.array_equal(sparse[:19], dense[:19]) and np.abs(sparse[19] - dense[19]).max() > 0.01
    assert np.array_equal(logits(rewritten(tiny, {"attention.compress_ratios": [0, 0, 0]})), sparse)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"attention.compress_ratios": [0, 4, 2]}, r"in blocks of \[2, 4\]"),
        ({"attention.indexer.top_k": 18}, "cannot choose 18 positions"),
        ({"attention.indexer.key_length": 8}, "RoPE does not fit"),
        ({"ple.layers": [0, 1]}, r"ple\.layers is \[0, 1\]"),
        ({"ple.head_offsets": [0, 1]}, "not an array of 4 numbers"),
        ({"ple.head_offsets": [0, 0, 0, 9000]}, "the shape of 'per_layer_token_embd"),
        ({"ple.layer_multipliers": [1, 1, 1 << 62]}, "does not fit its vocabulary"),
    ],
)
def test_keys_that_cannot_be_right_are_refused(tiny, keys, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        open_model(rewritten(tiny, keys))


def test_a_table_of_any_type_and_with_padding_is_kept_or_widened(tiny):
    values = np.pad(read_floats(GGUFFile(tiny), TABLE), [(0, 7), (0, 0)])
    for type, kept in [("BF16", "BF16"), ("Q4_0", "Q4_0"), ("Q5_1", "F16")]:
        raw = quantize(values, type)
        source = open_model(rewritten(tiny, tensors={TABLE: (type, values.shape, raw)})).source
        stored = StoredSource(source, ["F16"], "bf16")
        assert stored.tensors["ngrams"].type == kept
        assert np.allclose(read_floats(stored, "ngrams"), dequantize(raw, type)[:-7], rtol=1e-3)


def test_an_fp8_table_takes_its_scale(tiny):
    fp8 = torch.tensor(read_floats(GGUFFile(tiny), TABLE) * 64).to(torch.float8_e4m3fn)
    scale = "F32", (1, 1), quantize(np.full((1, 1), 1 / 64), "F32")
    tensors = {TABLE: ("I8", fp8.shape, fp8.view(torch.uint8).numpy()), "per_layer_token_embd.scale": scale}
    path = rewritten(tiny, tensors=tensors)
    entry = TABLE.encode() + np.uint32(2).tobytes() + np.array(fp8.shape[::-1], np.uint64).tobytes()
    path.write_bytes(
        path.read_bytes().replace(entry + bytes([gguf.GGMLQuantizationType.I8]), entry + b"\x2b")
    )
    with pytest.warns(UserWarning, match="widen to F16"):
        source = open_model(path).source
    assert np.array_equal(read_floats(source, "ngrams"), fp8.float().numpy() / 64)


def test_the_table_is_not_counted_as_memory_and_the_reference_reads_only_its_rows(tiny, tmp_path):
    size = write_hollow(tiny_qwen4(table_rows=400_000_000), "f16", tmp_path / "huge.gguf")
    small, huge = (inspect_gguf(path).memory["cpu"] for path in (tiny, tmp_path / "huge.gguf"))
    assert huge == msgspec.structs.replace(small, on_disk=size) and size > 90 << 30
    assert np.isfinite(logits(tmp_path / "huge.gguf")).all()


@pytest.mark.large
def test_an_export_holds_little_of_a_large_table(tmp_path):
    size = write_hollow(tiny_qwen4(table_rows=5_000_000), "f16", tmp_path / "a.gguf")
    script = "import sys, kilnlm; kilnlm.export(*sys.argv[1:], graphs=['kv']); "
    script += "print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.gguf", tmp_path / "bundle"])
    (archive,) = (tmp_path / "bundle").glob("*ngrams*")
    written = archive.stat().st_size
    archive.unlink()
    assert int(status.partition(b"VmHWM:")[2].split()[0]) << 10 < 700 << 20 < 1 << 30 < size <= written


@pytest.mark.large
def test_verify_passes_a_quantised_one_and_reaches_past_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("kilnlm_exporter.verify.checks.LONG_CONTEXT", 200)
    path = write_tiny_qwen4(tmp_path / "a.gguf", budget=256)
    report = verify(kilnlm.export(path, tmp_path / "bundle", graphs=["kv"]))
    details = {check.name: check.detail for check in report.checks}
    assert report.passed and "drafts" in details, report
    assert "positions 259 to 290" in details["long context"]


def test_the_stock_kernels_name_what_they_lack(tiny, tmp_path):
    with pytest.raises(UnsupportedModelError, match="lack sparse attention, hashed n-grams"):
        kilnlm.export(tiny, tmp_path / "bundle", kernels="stock")
    assert not (tmp_path / "bundle").exists()
