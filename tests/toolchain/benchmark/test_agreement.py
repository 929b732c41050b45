import numpy as np
import pytest
import torch

from kilnlm_toolchain.benchmark.agreement import compare_logits, shortfalls


def test_kl_agrees_with_torch():
    reference, other = np.random.default_rng(0).normal(500, 3, (2, 9, 50))
    p, q = (torch.tensor(logits).log_softmax(-1) for logits in (reference, other))
    expected = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert compare_logits(reference, other).kl == pytest.approx(float(expected))


def test_top1_largest_error_and_shortfalls():
    reference, other = np.array([[1.0, 0.75], [0, 2]]), np.array([[1.0, 1.25], [0, 2]])
    found = compare_logits(reference, other)
    assert (found.top1, found.largest_error) == (0.5, 0.5)
    assert shortfalls(reference, other.argmax(-1)).tolist() == [0.25, 0]
