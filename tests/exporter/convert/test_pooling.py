"""The files that sentence-transformers saves beside a model, in its older and newer forms."""

import json

import pytest

from kilnlm_exporter.convert.pooling import pooling_keys
from kilnlm_runtime.errors import ModelFileError

OLD, NEW = "sentence_transformers.models.", "sentence_transformers.base.modules."
POOLING = "sentence_transformers.sentence_transformer.modules.pooling.Pooling"


def read(folder, settings, *later, listed=True):
    types = [f"{NEW}transformer.Transformer", POOLING, *later]
    paths = ["", *(f"{index}_{type.rpartition('.')[2]}" for index, type in enumerate(types) if index)]
    for path in paths[1:]:
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(settings))
    if listed:
        modules = [{"idx": 0, "name": "", "path": p, "type": t} for p, t in zip(paths, types, strict=True)]
        (folder / "modules.json").write_text(json.dumps(modules))
    problems = []
    return pooling_keys(folder, problems)["pooling_type"], problems


@pytest.mark.parametrize(
    ("settings", "number"),
    [
        ({"embedding_dimension": 64, "pooling_mode": "mean", "include_prompt": True}, 1),
        ({"pooling_mode": ["cls"]}, 2),
        ({"pooling_mode": "lasttoken", "pooling_mode_mean_tokens": True, "include_prompt": False}, 3),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, 1),
        ({"pooling_mode_cls_token": True}, 2),
    ],
)
def test_both_spellings_of_a_pooling(tmp_path, settings, number):
    assert read(tmp_path, settings, f"{OLD}Normalize") == (number, [])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pooling_mode": "max"}, "'max'"),
        ({"pooling_mode": ["cls", "mean"]}, "'cls and mean'"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, "'mean and max_tokens'"),
        ({"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ({}, "not given"),
    ],
)
def test_another_pooling_is_refused(tmp_path, settings, words):
    (problem,) = read(tmp_path, settings)[1]
    assert words in problem


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("type", [f"{OLD}Dense", f"{NEW}dense.Dense", f"{OLD}LayerNorm", "custom.Head"])
def test_a_module_that_is_not_applied_is_refused_by_name(tmp_path, type, listed):
    (problem,) = read(tmp_path, {"pooling_mode": "mean"}, type, listed=listed)[1]
    assert type.rpartition(".")[2] in problem


def test_a_damaged_list_is_not_passed_over(tmp_path):
    (tmp_path / "modules.json").write_text("{}")
    with pytest.raises(ModelFileError, match=r"modules\.json"):
        pooling_keys(tmp_path, [])
