"""Run llama.cpp's converter on checkpoints, with a given vocabulary. A script, as it needs its own `gguf`.

their_converter.py LLAMA_CPP VOCABULARY.json CHECKPOINT...      writes CHECKPOINT/theirs.gguf, in F32

A checkpoint's own vocabulary.txt comes before VOCABULARY.json. One with a file named "apart" also gets
its model and its head for drafts as two files, no-mtp.gguf and mtp.gguf.
"""

import json
import sys
from pathlib import Path
from unittest import mock


def dense_nemotron(config):
    """As NVIDIA writes its config. The converter takes the one that transformers saves for a mixture."""
    if "mlp" not in (kinds := config.pop("layers_block_type", ())):
        return None
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
    own = {"hybrid_override_pattern": "".join(map(letters.get, kinds)), "num_hidden_layers": len(kinds)}
    return {key: value for key, value in config.items() if "expert" not in key} | own


def main(root, vocabulary, *folders):
    sys.path[:1] = [root, str(Path(root, "gguf-py"))]
    import conversion
    import gguf

    def set_vocab(model):
        own = model.dir_model / "vocabulary.txt"
        for key, value in json.loads((own if own.exists() else Path(vocabulary)).read_text()).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            model.gguf_writer.add_key_value(key, value, kind)

    def write(folder, name, **flags):
        config = json.loads((folder / "config.json").read_text())
        kind = conversion.get_model_class(*config["architectures"])
        with mock.patch.multiple(kind, **{"no_mtp": False} | flags):
            model = kind(
                folder,
                gguf.LlamaFileType.ALL_F32,
                folder / name,
                eager=True,
                hparams=dense_nemotron(config),
                sentence_transformers_dense_modules=True,
            )
            type(getattr(model, "impl", model)).set_vocab = set_vocab
            model.write()

    for folder in map(Path, folders):
        write(folder, "theirs.gguf")
        if (folder / "apart").exists():
            write(folder, "no-mtp.gguf", no_mtp=True)
            write(folder, "mtp.gguf", mtp_only=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
