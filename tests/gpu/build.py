"""Export the GPU suite's bundles, which needs no GPU: python -m tests.gpu.build FOLDER [TARGET [CASE...]]"""

import json
import shutil
import sys
from pathlib import Path

import kilnlm
from scripts.gpu_modules import compile_step
from tests.gpu import deep_step
from tests.gpu.cases import CASES, FAMILIES
from tests.support.needs import shared_folder
from tests.support.tiny_models import write_tiny


def build(folder, target="cuda", *names):
    for name in names or [*CASES, *FAMILIES, "deep"]:
        if name == "deep":
            compile_step(Path(folder), name, deep_step.step(), target)
            continue
        home = Path(folder) / name
        home.mkdir(parents=True, exist_ok=True)
        if name in FAMILIES:
            FAMILIES[name](home / "model.gguf")
            kilnlm.export(home / "model.gguf", home / "bundle", [target])
            continue
        case = CASES[name]
        model, schedule = home / "model.gguf", home / "schedule.json"
        if case.model:
            write_tiny(model, **case.model)
        else:
            shutil.copyfile(shared_folder() / "data" / "stories260K.gguf", model)
        schedule.write_text(json.dumps({"format_version": 1, "cuda": case.rules}))
        targets = [f"cuda-sm_{case.level}" if case.level else target]
        kilnlm.export(model, home / "bundle", targets, schedule=schedule, **case.options)
        if not case.model:
            kilnlm.export(model, home / "stock", targets, kernels="stock")
        print(f"Built {home}")


if __name__ == "__main__":
    build(*sys.argv[1:])
