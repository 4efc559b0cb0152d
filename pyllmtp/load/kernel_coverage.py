"""How much of a model file is in weight types that our CPU kernels multiply."""

import logging
from dataclasses import dataclass
from typing import Self

from pyllmtp.llama import multiplied_types
from pyllmtp.llama.model import Model
from pyllmtp.models.file import ModelFile

logger = logging.getLogger("pyllmtp")

_MIN_SHARE = 0.9  # below this, a load says so


@dataclass(frozen=True)
class KernelCoverage:
    kernels: str
    share: float  # of the tensors' bytes
    other_tensors: dict[str, str]  # the type of each tensor that is left to ggml

    @classmethod
    def of(cls, file: ModelFile, kernels: str) -> Self:
        ours = multiplied_types(kernels)
        others = {name: kind for name, kind in file.tensor_types.items() if kind not in ours}
        other_bytes = sum(file.tensor_bytes[name] for name in others)
        share = 1 - other_bytes / max(1, sum(file.tensor_bytes.values()))
        return cls(kernels, share, others)

    def __str__(self) -> str:
        if self.kernels == "stock":
            return "ggml's CPU kernels handle the whole file"
        text = f"our {self.kernels} kernels handle {int(100 * self.share)}% of the file's bytes"
        other_types = ", ".join(sorted(set(self.other_tensors.values())))
        return f"{text}, and ggml's handle {other_types}" if other_types else text


def log_low_coverage(file: ModelFile, model: Model) -> None:
    """A warning where another file would run faster, which is not so on a GPU or with ggml's."""
    coverage = KernelCoverage.of(file, model.kernels)
    if coverage.share >= _MIN_SHARE:
        return
    devices = model.tensor_devices()
    # The token embeddings are always on the CPU, but are only looked up.
    multiplied = coverage.other_tensors.keys() - {"token_embd.weight"}
    if model.kernels != "stock" and any(devices.get(name) == "CPU" for name in multiplied):
        logger.warning(
            "Kernels: %s. With ggml's, drafts gain less and a near-tie can change the text. To "
            "avoid that, take a quantization without those types.",
            coverage,
        )
    else:
        logger.info("Kernels: %s.", coverage)
