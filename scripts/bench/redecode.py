"""A token from `redecode_cached` against one from the kv graph, both on plain `iree.runtime`.

python -m scripts.bench.redecode BUNDLE [LENGTH]
"""

import sys
import time
from pathlib import Path
from statistics import median

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.loading import choose_target

_ROUNDS, _TOKENS = 15, 8


def main(path: str, length: str = "60") -> None:
    bundle, config, weights = Bundle(path), rt.Config("local-task"), rt.ParameterIndex()
    target = bundle.module(choose_target(bundle))
    weights.load(str(Path(path) / target.archive))
    parameters = rt.create_io_parameters_module(config.vm_instance, weights.create_provider(scope="model"))
    code = rt.VmModule.copy_buffer(config.vm_instance, (Path(path) / target.vmfb).read_bytes())
    hal = rt.create_hal_module(config.vm_instance, config.device)
    module = rt.load_vm_modules(parameters, hal, code, config=config)[-1]
    text = np.random.default_rng(0).integers(1, bundle.manifest.model.vocab, int(length), np.int32)
    rows = np.array([text, 0 * text, range(len(text))], np.int32)
    _, state = module.prefill(rows, module.new_state(1))
    times: list[tuple[float, float]] = []
    for end in [*range(len(text) - _TOKENS, len(text) + 1)] * _ROUNDS:
        padded, started = np.pad(text[:end], (0, bundle.manifest.seq - end))[None], time.perf_counter()
        module.redecode_cached(padded).to_host()
        between = time.perf_counter()
        token, state = module.prefill(rows[:, end - 1 : end].copy(), state)
        token.to_host()
        times.append((between - started, time.perf_counter() - between))
    cached, kv = (1000 * median(column) for column in zip(*times, strict=True))
    print(f"{cached:.2f} ms against {kv:.2f}: {median(a / b for a, b in times):.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
