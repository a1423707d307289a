"""The nodes. Users' `custom_nodes` folders import this module by name, so it must stay here."""

from __future__ import annotations

import logging
from typing import Any

from attnsel.adapters.registry import parse_names
from attnsel.core.budget import DEFAULT_MAX_ERROR
from attnsel.core.errors import AttnselError, UsageError
from attnsel.integrations.comfyui.hook import SLOT, hook
from attnsel.integrations.comfyui.sampling import Sampling
from attnsel.planning.check import backends, check
from attnsel.planning.rules import parse_rules

_WRAPPER = ("sampler_sample", "attnsel")  # by then, other nodes' patches are in the model
_logger = logging.getLogger("attnsel")


class AttnselBackend:
    DESCRIPTION = "Runs this model's attention on the chosen backend while it samples."
    CATEGORY = "attnsel"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = ["auto", "fast", *(each.name for each in backends() if each.available)]
        names += [] if check("sparse") or "sparse" in names else ["sparse"]
        error = {"default": DEFAULT_MAX_ERROR, "min": 0.01, "max": 1.0, "step": 0.01}
        budget = "The error allowed in each head. The rest runs exactly. For sparse, try 0.1."
        backend = "auto is the fastest exact backend. fast may use INT8."
        rules = "One glob=backend on each line, such as *.cross_attn=sdpa. The first match wins."
        guard = "When attention gives NaN: retry that call in float32, or raise an error."
        return {
            "required": {"model": ("MODEL",), "backend": (names, {"tooltip": backend})},
            "optional": {
                "rules": ("STRING", {"default": "", "multiline": True, "tooltip": rules}),
                "on_nonfinite": (["none", "retry", "raise"], {"tooltip": guard}),
                "max_error": ("FLOAT", {**error, "tooltip": budget}),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, backend: str | None) -> str | bool:
        """Says why a workflow from another machine cannot run. A linked input is None for now."""
        try:
            return backend is None or " ".join(map(str, check(backend))) or True
        except AttnselError as error:
            return str(error)

    def patch(
        self,
        model: Any,
        backend: str,
        rules: str = "",
        on_nonfinite: Any = "none",
        max_error: float | None = None,
    ) -> tuple[Any]:
        reaction = None if on_nonfinite == "none" else on_nonfinite
        by_layer = parse_rules(rules, " in the node's rules")
        sampling = Sampling(parse_names(backend), by_layer, reaction, max_error)
        with sampling.applied_to(model.get_model_object("diffusion_model")):
            pass  # so that a refusal shows on this node
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        if options.get(SLOT, hook) is not hook:
            _logger.info("attnsel: %s replaces the attention that an earlier node set.", backend)
        options[SLOT] = hook
        model.remove_wrappers_with_key(*_WRAPPER)
        model.add_wrapper_with_key(*_WRAPPER, sampling)
        return (model,)


class AttnselReport:
    DESCRIPTION = "Shows what ran in each attention layer when the model last sampled."
    CATEGORY = "attnsel"
    RETURN_TYPES = ("STRING",)
    FUNCTION = "show"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        latent = "The sampler's output, so that the report comes after it."
        return {"required": {"model": ("MODEL",), "latent": ("LATENT", {"tooltip": latent})}}

    def show(self, model: Any, latent: object) -> dict[str, Any]:
        found = model.get_wrappers(*_WRAPPER)
        if not found:
            raise UsageError("This model has no backend. Connect AttnselBackend's output here.")
        text = found[0].last_report
        _logger.info("attnsel report\n%s", text)
        return {"ui": {"text": [text]}, "result": (text,)}


NODE_CLASS_MAPPINGS = {each.__name__: each for each in (AttnselBackend, AttnselReport)}
