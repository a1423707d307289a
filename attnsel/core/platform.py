"""The machine as a plain value, so that any machine can be described by hand."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnsel.core.errors import UsageError

_GPU_KINDS = ("cuda", "rocm")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} ({sm(self.capability)})"


@dataclass(frozen=True)
class Package:
    """An installed distribution. `error` says why it does not import, if it does not."""

    name: str
    version: str
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Platform:
    os: str = "linux"
    """"linux", "windows" or "darwin"."""
    torch: str = ""
    accelerator: str = "cpu"
    """"cuda", "rocm", "mps", "xpu", "cpu", or the type of another torch device."""
    runtime: str | None = None
    """The CUDA or ROCm version that torch was built for."""
    gpus: tuple[Gpu, ...] = ()
    cudnn: tuple[int, int] | None = None
    torch_flash: bool = False
    """Whether torch was built with its copy of FlashAttention."""
    packages: tuple[Package, ...] = ()
    autocast: str | None = None
    """The dtype that autocast is casting to, such as "bfloat16"."""
    triton_interpreter: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "gpus", tuple(self.gpus))
        object.__setattr__(self, "packages", tuple(self.packages))
        if bool(self.gpus) != (self.accelerator in _GPU_KINDS):
            raise UsageError(
                f"Platform has accelerator={self.accelerator!r} and {len(self.gpus)} GPUs. "
                "List GPUs for 'cuda' and 'rocm', and for nothing else."
            )


def sm(capability: tuple[int, int]) -> str:
    return f"sm{capability[0]}{capability[1]}"


def capability(platform: Platform) -> tuple[int, int]:
    """That of the first NVIDIA GPU, or (0, 0) where there is none."""
    return platform.gpus[0].capability if platform.accelerator == "cuda" else (0, 0)


def package(platform: Platform, name: str) -> Package | None:
    return next((found for found in platform.packages if found.name == name), None)


def each_device(platform: Platform) -> list[Platform]:
    """The platform as each of its GPUs sees it."""
    return [replace(platform, gpus=(gpu,)) for gpu in platform.gpus] or [platform]
