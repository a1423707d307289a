"""The nodes. Users' `custom_nodes` folders import this module by name, so it must stay here."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any

from attnsel.core.budget import DEFAULT_MAX_ERROR
from attnsel.core.descriptions import DESCRIPTIONS
from attnsel.core.errors import AttnselError
from attnsel.integrations.comfyui import choices
from attnsel.integrations.comfyui.hook import SLOT, hook
from attnsel.integrations.comfyui.sampling import Sampling
from attnsel.planning.check import check

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
_WRAPPER = ("sampler_sample", "attnsel")  # by then, other nodes' patches are in the model
_ALIASES = ("attention", "sage", "sageattention", "flash", "xformers", "sdpa", "int8", "speed")
_NO_BACKEND = (
    "ComfyUI's own attention ran: the Attention Backend node is bypassed or not connected."
)
_logger = logging.getLogger("attnsel")


def _compute_dtype(model: Any, workflow: dict[str, Any]) -> Any:
    """None if the model does not say, or if a later node may change it."""
    if not any("ComputeDtype" in each["class_type"] for each in workflow.values()):
        with contextlib.suppress(AttributeError):
            return model.get_model_object("manual_cast_dtype") or model.model_dtype()
    return None


class AttnselBackend:
    DESCRIPTION = "Runs this model's attention on the chosen backend while it samples."
    CATEGORY = "attnsel"
    SEARCH_ALIASES = _ALIASES
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = choices.menu()
        backend = "\n".join(
            f"{name}: {DESCRIPTIONS[name]}" for name in names if name in DESCRIPTIONS
        )
        error = {"default": DEFAULT_MAX_ERROR, "min": 0.01, "max": 1.0, "step": 0.01}
        budget = "The error allowed in each head. The rest runs exactly. For sparse, try 0.1."
        rules = "One layers=backend on each line, such as *cross*=auto. The first match wins."
        guard = "Against black images: retry a call that gave NaN in float32, or raise an error."
        text = {"default": "", "multiline": True, "placeholder": rules, "tooltip": rules}
        return {
            "required": {"model": ("MODEL",), "backend": (names, {"tooltip": backend})},
            "optional": {
                "rules": ("STRING", text),
                "on_nonfinite": (["none", "retry", "raise"], {"tooltip": guard}),
                "max_error": ("FLOAT", {**error, "tooltip": budget}),
            },
            "hidden": {"workflow": "PROMPT"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, backend: str | None) -> str | bool:
        """Says why a workflow from another machine cannot run. A linked input is None for now."""
        try:
            return backend is None or " ".join(map(str, check(backend))) or True
        except AttnselError as error:
            return choices.for_the_node(error)

    def patch(
        self,
        model: Any,
        backend: str,
        rules: str = "",
        on_nonfinite: Any = "none",
        max_error: float | None = None,
        workflow: dict[str, Any] | None = None,
    ) -> tuple[Any]:
        names, by_layer = choices.parse(backend, rules, _compute_dtype(model, workflow or {}))
        reaction = None if on_nonfinite == "none" else on_nonfinite
        sampling = Sampling(names, by_layer, reaction, max_error)
        sampling.rehearse(model.get_model_object("diffusion_model"))
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        if options.get(SLOT, hook) is not hook:
            _logger.info("attnsel: %s replaces the attention that an earlier node set.", backend)
        options[SLOT] = hook
        model.remove_wrappers_with_key(*_WRAPPER)
        model.add_wrapper_with_key(*_WRAPPER, sampling)
        return (model,)


class AttnselReport:
    DESCRIPTION = "Shows what a sampler's attention ran on, and how much time that saved."
    CATEGORY = "attnsel"
    SEARCH_ALIASES = _ALIASES
    RETURN_TYPES = ("STRING",)
    FUNCTION = "show"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        model = ("MODEL", {"tooltip": "The model that goes into the sampler."})
        return {"required": {"model": model, "latent": ("LATENT", {"tooltip": "Its output."})}}

    def show(self, model: Any, latent: dict[str, Any] | None) -> dict[str, Any]:
        found = model.get_wrappers(*_WRAPPER)
        text = found[0].reports.of(latent) if found else _NO_BACKEND
        _logger.info("attnsel report\n%s", text)
        return {"ui": {"text": [text]}, "result": (text,)}


NODE_CLASS_MAPPINGS = {each.__name__: each for each in (AttnselBackend, AttnselReport)}
NODE_DISPLAY_NAME_MAPPINGS = {
    "AttnselBackend": "Attention Backend (attnsel)",
    "AttnselReport": "Attention Report (attnsel)",
}
WEB_DIRECTORY = str(Path(__file__).with_name("web"))
