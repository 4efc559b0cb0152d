"""GGUF files that have the header of each kind of file, and weights that cannot run."""

import itertools

import gguf
import numpy as np

WEIGHT_BYTES = 1 << 20  # more than the first read of a header, so that tests can tell them apart


class Stubs:
    """Each call writes a new file and returns its path."""

    def __init__(self, folder):
        folder.mkdir()
        self._paths = (folder / f"{number}.gguf" for number in itertools.count())

    def model(self, with_head=False, architecture="qwen35", **facts):
        tensors = ["blk.0.attn_norm.weight", *["blk.1.nextn.eh_proj.weight"] * with_head]
        return self._language_model(architecture, 1, int(with_head), tensors, **facts)

    def head(self, **facts):
        return self._language_model("qwen35", 1, 1, ["blk.1.nextn.eh_proj.weight"], **facts)

    def gemma_head(self):
        return self._language_model("gemma4-assistant", 0, 2, ["blk.0.attn_norm.weight"])

    def drafter(self, architecture, **facts):
        return self._language_model(architecture, 1, 0, ["fc.weight"], mask_token=0, **facts)

    def shards(self):
        """As large models are published: the first shard has the keys, and no tensor."""
        return self._language_model("qwen35", 1, 0, []), self._write("", {}, ["blk.0.x.weight"])

    def projector(self, n_embd=64, name=None):
        keys = {"clip.has_vision_encoder": True, "clip.vision.projection_dim": n_embd}
        return self._write("clip", keys | {"general.name": name}, ["mm.0.weight"])

    def raw(self, data):
        (path := next(self._paths)).write_bytes(data)
        return path

    def _language_model(
        self,
        architecture,
        layers,
        heads,
        tensors,
        n_embd=64,
        n_vocab=100,
        name=None,
        mask_token=None,
        is_shared=None,
        **more,
    ):
        keys = {"block_count": layers + heads, "nextn_predict_layers": heads}
        keys["nextn_shared_target_tensors"] = is_shared
        keys = {f"{architecture}.{k}": v for k, v in (keys | {"embedding_length": n_embd}).items()}
        keys |= {"general.name": name, "tokenizer.ggml.tokens": [*map(str, range(n_vocab))]}
        keys["tokenizer.ggml.mask_token_id"] = mask_token
        return self._write(architecture, keys, tensors, **more)

    def _write(self, architecture, keys, tensors, weight_bytes=WEIGHT_BYTES):
        writer = gguf.GGUFWriter(path := next(self._paths), architecture)
        adders = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string}
        for key, value in keys.items():
            if value is not None:
                adders.get(type(value), writer.add_array)(key, value)
        for name in tensors:
            writer.add_tensor_info(name, [weight_bytes // 4], np.dtype(np.float32), weight_bytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("r+b") as file:  # the weights are a hole, which takes no disk space
            file.truncate(file.seek(0, 2) + writer.data_alignment + len(tensors) * weight_bytes)
        return path
