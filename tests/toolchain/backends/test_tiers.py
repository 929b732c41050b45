"""Each instruction set, by its target name: under qemu where that has it, and else on this CPU."""

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.expectation import Expectation
from kilnlm_exporter.verify.rounding import rounding_of
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.devices import host
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.android.folder import android_modules
from kilnlm_toolchain.backends.cpu.targets import CPU_TIERS
from kilnlm_toolchain.backends.targets import resolve_target
from tests.support.emulation import Emulated, way_to_run
from tests.support.tiny_models import write_tiny, write_tiny_qwen4

LACKING = {  # for each target, a CPU that is not enough
    "x86-64-v4-vnni": ("Haswell", "avx512f"),
    "x86-64-v3-vnni": ("Haswell", "avxvnni"),
    "x86-64-v3": ("Nehalem", "avx"),
    "arm64-i8mm": ("cortex-a76", "i8mm"),
    "arm64-dotprod": ("cortex-a53", "dotprod"),
}
TOKENS = np.random.default_rng(0).integers(0, 256, 37).tolist()


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """Weights of 8, 4 and 16 bits, whose products differ the most between the tiers."""
    types = {"ffn_up": "Q4_0", "ffn_gate": "Q4_0", "ffn_down": "BF16"}
    return write_tiny(tmp_path_factory.mktemp("tiers") / "a.gguf", depth=1, type="Q8_0", types=types)


@pytest.mark.parametrize(("makers_own", "last"), [("sse4a", "avx512bf16"), ("amx_tile", "avx512vnni")])
def test_only_amd_gets_bf16_products_unasked(monkeypatch, makers_own, last):
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset([*CPU_TIERS[0].features, makers_own]))
    assert resolve_target("cpu").features[-1] == last


@pytest.mark.large
@pytest.mark.parametrize("tier", CPU_TIERS, ids=lambda tier: tier.name)
def test_a_tier_gives_the_references_logits(gguf, tmp_path, tier):
    bundle = Bundle(kilnlm.export(gguf, tmp_path / "bundle", [tier.name], graphs=["kv"]))
    assert bundle.module(tier.name).features == tier.features
    if tier.name in LACKING:
        cpu, feature = LACKING[tier.name]
        refused = Emulated(bundle, tier.name, tmp_path / "older", cpu).run("generate", np.array([1]), 1)
        assert refused.returncode > 0
        assert f"lacks {feature}, which the target {tier.name} needs" in refused.stderr.decode()
    if not way_to_run(tier):
        pytest.skip(f"{tier.name} compiles, but neither this CPU nor qemu can run it")
    emulated, model = Emulated(bundle, tier.name, tmp_path / "folder"), open_model(gguf)
    rounding = rounding_of("custom", bundle.module(tier.name))
    expected = Expectation(model, model.source, "f16", rounding, TOKENS, range(len(TOKENS)))
    many = emulated.logits(TOKENS[:37])  # a GEMM with an odd row
    assert expected.compare(range(37), many).share <= 1
    for count in (1, 5):
        np.testing.assert_array_equal(emulated.logits(TOKENS[:count]), many[:count])


@pytest.mark.large
@pytest.mark.parametrize("target", ["android-arm64-dotprod", "android-x86-64"])
def test_qwen4_past_its_budget_on_narrow_vectors(tmp_path, target):
    gguf = write_tiny_qwen4(tmp_path / "a.gguf", "f16", head=False, budget=16)
    bundle, model = (
        Bundle(kilnlm.export(gguf, tmp_path / "bundle", [target], graphs=["kv"])),
        open_model(gguf),
    )
    rounding = rounding_of("custom", bundle.module(target))
    expected = Expectation(model, model.source, "f16", rounding, TOKENS, range(len(TOKENS)))
    assert (
        expected.compare(range(37), Emulated(bundle, target, tmp_path / "folder").logits(TOKENS)).share <= 1
    )
    with pytest.raises(UsageError, match="table of n-grams"):
        android_modules(bundle)
