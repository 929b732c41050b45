import pytest

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from tests.support.emulation import ANDROID_TARGETS
from tests.support.model_cases import KERNEL_TYPES
from tests.support.tiny_models import PROJECTIONS, write_tiny


@pytest.fixture(scope="session")
def every_format(tmp_path_factory):
    """One model with a matrix of each kernel's format, for this machine and for each Android target."""
    names = [f"blk.{layer}.{name}" for layer in range(3) for name in PROJECTIONS]
    types = dict(zip(names[: len(KERNEL_TYPES)], KERNEL_TYPES, strict=True)) | {
        "token_embd": "Q4_K",
        "output": "Q6_K",
    }
    folder = tmp_path_factory.mktemp("android")
    gguf = write_tiny(
        folder / "a.gguf", context=300, depth=3, width=256, ffn_width=256, type="Q8_0", types=types
    )
    return Bundle(kilnlm.export(gguf, folder / "bundle", ["cpu", *ANDROID_TARGETS], seq=24))
