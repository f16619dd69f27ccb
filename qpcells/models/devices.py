"""Choose where a network runs, and in what precision."""

import os
from dataclasses import dataclass

import torch

from qpcells.core.errors import QpcellsError
from qpcells.core.memory import reuse_freed_memory

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Device:
    """A torch device and the number type to compute in."""

    where: torch.device
    dtype: torch.dtype

    def place[Network: torch.nn.Module](self, network: Network) -> Network:
        """Move a network here for inference, in our precision and with channels last."""
        reuse_freed_memory()
        network.to(self.where, self.dtype).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network

    def each(self) -> list[Device]:
        """Plain `cuda` stands for every GPU that this process may use."""
        if self.where != torch.device("cuda"):
            return [self]
        return [
            Device(torch.device("cuda", n), self.dtype) for n in range(torch.cuda.device_count())
        ]

    def __str__(self) -> str:
        precision = next(name for name, dtype in _PRECISIONS.items() if dtype == self.dtype)
        if self.where.type == "cuda":
            return f"{torch.cuda.get_device_name(self.where)}, {precision}"
        return f"{self.where.type.upper()}, {precision}"


def cpu_has_bf16() -> bool:
    """Say whether the CPU has bfloat16. Emulating it is several times slower than fp32."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2")):
        return False
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def choose_device(name: str = "auto", precision: str = "auto") -> Device:
    """Resolve `auto`, `cpu`, `mps`, `cuda` or `cuda:N`, and `auto`, `fp32`, `bf16` or `fp16`."""
    name, precision = name.lower(), precision.lower()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda"] * bool(gpus) + gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name == "auto":
        name = present[0]
    if name not in present:
        raise QpcellsError(
            f"PyTorch finds no device '{name}' here. Pass --device with one of: "
            f"{', '.join(present)}. A GPU needs its driver and a PyTorch build that supports it."
        )
    if precision == "auto":
        precision = "fp16" if name != "cpu" else "bf16" if cpu_has_bf16() else "fp32"
    if precision not in _PRECISIONS:
        raise QpcellsError(
            f"There is no precision '{precision}'. Use auto, {', '.join(_PRECISIONS)}."
        )
    return Device(torch.device(name), _PRECISIONS[precision])
