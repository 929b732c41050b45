"""Run llama.cpp's converter on checkpoints, with a given vocabulary. A script, as it needs its own `gguf`.

their_converter.py LLAMA_CPP VOCABULARY.json CHECKPOINT...      writes CHECKPOINT/theirs.gguf, in F32

A checkpoint's own vocabulary.txt comes before VOCABULARY.json.
"""

import json
import sys
from pathlib import Path


def main(root, vocabulary, *folders):
    sys.path[:1] = [root, str(Path(root, "gguf-py"))]
    import conversion
    import gguf

    def set_vocab(model):
        own = model.dir_model / "vocabulary.txt"
        for key, value in json.loads((own if own.exists() else Path(vocabulary)).read_text()).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            model.gguf_writer.add_key_value(key, value, kind)

    for folder in map(Path, folders):
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        kind = conversion.get_model_class(name)
        model = kind(
            folder,
            gguf.LlamaFileType.ALL_F32,
            folder / "theirs.gguf",
            eager=True,
            sentence_transformers_dense_modules=True,
        )
        type(getattr(model, "impl", model)).set_vocab = set_vocab
        model.write()


if __name__ == "__main__":
    main(*sys.argv[1:])
