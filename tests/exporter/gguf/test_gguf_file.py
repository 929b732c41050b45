import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilnlm_exporter.gguf import header as gguf_header
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.architectures import open_model
from kilnlm_runtime.errors import KilnError, ModelFileError
from tests.support import llama_cpp
from tests.support.tiny_models import write_tiny

UINT8, STRING, ARRAY = 0, 8, 9


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=(), tensors=()):
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors])


def key(name, type, value):
    return text(name) + struct.pack("<I", type) + value


def tensor(name, shape, type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


def nested(depth):
    return struct.pack("<IQ", ARRAY, 1) * (depth - 1) + struct.pack("<IQB", UINT8, 1, 7)


def contents(file):
    return {name: file.read(name, 0, tensor.rows).tobytes() for name, tensor in file.tensors.items()}


def refusal(tmp_path, data):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ModelFileError) as caught:
        GGUFFile(tmp_path / "bad.gguf")
    return str(caught.value).replace(str(tmp_path), "")


def assert_reads_as_the_gguf_package_does(path):
    ours, theirs = GGUFFile(path), gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert dict(ours.metadata) == fields
    assert contents(ours) == {tensor.name: tensor.data.tobytes() for tensor in theirs.tensors}
    assert ours.shapes == {tensor.name: tuple(tensor.shape[::-1]) for tensor in theirs.tensors}


def test_a_real_file(shared):
    assert_reads_as_the_gguf_package_does(shared / "data/stories260K.gguf")


@pytest.mark.parametrize("alignment", [8, 16, 64, 4096])
def test_alignment_and_every_type_of_number(tmp_path, alignment):
    kinds = [np.uint8, np.int8, np.uint16, np.int16, np.int32, np.uint64, np.int64, np.float64, np.bool]
    metadata = {f"test.{kind.__name__}": kind(7) for kind in kinds} | {"general.alignment": alignment}
    path = write_tiny(tmp_path / "a.gguf", vocab=259, type="Q8_0", metadata=metadata)
    assert_reads_as_the_gguf_package_does(path)


def test_rows_are_read_by_range(tiny_gguf):
    file = GGUFFile(tiny_gguf)
    assert np.array_equal(file.read("output.weight", 7, 19), file.read("output.weight", 0, 300)[7:19])
    with pytest.raises(IndexError):
        file.read("output.weight", 299, 301)


def test_nested_arrays(tmp_path):
    (tmp_path / "a.gguf").write_bytes(header([key(b"a", ARRAY, nested(3))]))
    assert GGUFFile(tmp_path / "a.gguf").metadata["a"] == [[[7]]]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (b"lmgg\0\x7d\0\0", "old GGML"),
        (text(b'{"a": {}}'), "safetensors"),
        (b"PK\x03\x04", "not a GGUF"),
        (b"GGUF\x01\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\x04\0\0\0" + bytes(16), "version 4"),
        (b"GGUF\0\0\0\x03" + bytes(16), "big-endian"),
    ],
)
def test_other_files_are_named(tmp_path, data, words):
    assert words in refusal(tmp_path, data)


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(ModelFileError, match="is a folder"):
        GGUFFile(tmp_path)
    with pytest.raises(ModelFileError, match="No such file"):
        GGUFFile(tmp_path / "absent.gguf")


@pytest.mark.parametrize("size", [2, 10, 1000, 5000, -1])
def test_truncation_gives_both_sizes(tiny_gguf, tmp_path, size):
    whole = tiny_gguf.read_bytes()
    message = refusal(tmp_path, whole[:size])
    assert f"truncated: it has {len(whole[:size]):,} bytes" in message
    assert size > 0 or f"{len(whole):,}" in message


def test_a_file_that_shrinks_after_opening(tiny_gguf, tmp_path):
    file = GGUFFile(shutil.copy(tiny_gguf, tmp_path))
    file.paths[0].write_bytes(tiny_gguf.read_bytes()[:-4])
    with pytest.raises(ModelFileError, match="truncated"):
        contents(file)


LIES = {
    "tensor count": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0),
    "key count": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 63),
    "key's length": header([struct.pack("<Q", 1 << 30)]),
    "string's length": header([key(b"a", ARRAY, struct.pack("<IQQ", STRING, 1, 1 << 62))]),
    "array items": header([key(b"a", ARRAY, struct.pack("<IQ", STRING, 1 << 33))]),
    "truncated": header([key(b"a", STRING, struct.pack("<Q", gguf_header.MAX_STRING_BYTES))]),
    "nesting": header([key(b"a", ARRAY, nested(5000))]),
    "unknown type 77": header([key(b"a", 77, b"")]),
    "key 'a' appears twice": header([key(b"a", UINT8, b"1")] * 2),
    "alignment is 0": header([key(b"general.alignment", UINT8, b"\0")]),
    "rank": header(tensors=[tensor(b"t", [1] * 5)]),
    "needs at least": header(tensors=[tensor(b"t", [1 << 62, 1 << 62])]),
    "cannot have the shape": header(tensors=[tensor(b"t", [33], type=8)]),
    "not aligned": header(tensors=[tensor(b"t", [1], offset=4)]),
    "overlaps": header(tensors=[tensor(b"t", [16]), tensor(b"u", [16], offset=32)]),
    "tensor 't' appears twice": header(tensors=[tensor(b"t", [1]), tensor(b"t", [1], offset=32)]),
}


@pytest.mark.parametrize("words", LIES)
def test_a_header_that_lies_is_refused_without_a_large_allocation(tmp_path, words):
    tracemalloc.start()
    try:
        assert words in refusal(tmp_path, LIES[words] + bytes(256))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def shards(tiny_gguf, tmp_path):
    return llama_cpp.split(tiny_gguf, tmp_path / "part", tensors_per_shard=8)


def test_a_split_set_is_found_from_any_shard(tiny_gguf, shards):
    assert len(shards) == 3
    for shard in shards:
        file = GGUFFile(shard)
        assert file.paths == shards
        assert contents(file) == contents(GGUFFile(tiny_gguf))


def test_a_broken_split_set(shards):
    shards[1].unlink()
    with pytest.raises(ModelFileError, match=f"lacks {shards[1].name}"):
        GGUFFile(shards[2])
    shutil.copy(shards[2], shards[1])
    with pytest.raises(ModelFileError, match="not shard 2 of 3"):
        GGUFFile(shards[0])
    with pytest.raises(ModelFileError, match="one of 3 shards"):
        GGUFFile(shards[0].rename(shards[0].with_name("renamed.gguf")))


def assert_opens_or_is_refused(path):
    try:
        model = open_model(path)
    except KilnError as error:
        assert len(str(error)) < 5000 and "\x1b" not in str(error)
    else:
        assert {name: len(data) for name, data in contents(model.source).items()} == {
            name: tensor.size for name, tensor in model.source.tensors.items()
        }


@settings(max_examples=300)
@given(data=st.data())
def test_a_header_with_random_damage_opens_or_is_refused(tiny_gguf, data):
    whole = bytearray(tiny_gguf.read_bytes())
    end = gguf_header.read_header(tiny_gguf).data_start
    # Most of a header is the vocabulary. The keys and the table of tensors at its end matter more.
    places = st.integers(0, end) | st.integers(0, 300) | st.integers(end - 1800, end)
    patches = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, bytes(8), b"\x1b"])
    for place, patch in data.draw(st.lists(st.tuples(places, patches), min_size=1, max_size=3)):
        whole[place : place + len(patch)] = patch
    path = tiny_gguf.with_name("damaged.gguf")
    path.write_bytes(whole)
    assert_opens_or_is_refused(path)


KEYS = """block_count context_length embedding_length feed_forward_length expert_count attention.head_count
attention.head_count_kv attention.key_length attention.layer_norm_rms_epsilon attention.sliding_window
attention.sliding_window_pattern rope.dimension_count rope.freq_base rope.freq_base_swa rope.scaling.type
rope.scaling.factor rope.scaling.original_context_length"""
SCALARS = st.integers(0, 70) | st.floats(width=32) | st.booleans() | st.sampled_from(["yarn", "\x1b[2J"])
VALUES = SCALARS | SCALARS.map(lambda x: [x, x]) | st.integers(-(1 << 63), (1 << 63) - 1).map(np.int64)


@settings(max_examples=100)
@given(keys=st.dictionaries(st.sampled_from(KEYS.split()), st.none() | VALUES, min_size=1, max_size=3))
def test_any_hyperparameter_opens_or_is_refused(tiny_gguf, keys):
    usual = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "attention.sliding_window": 4}
    assert_opens_or_is_refused(write_tiny(tiny_gguf.with_name("odd.gguf"), "gemma3", keys=usual | keys))
