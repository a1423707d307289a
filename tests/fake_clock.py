"""A clock that only a test's backends advance, and which so stands in for their speed."""

import dataclasses

import torch.nn.functional as F

import attnsel
from attnsel.adapters import registry


class Clock:
    """Backend sdpa takes 10 ms on it."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    def add(
        self,
        name,
        ms,
        backward=0,
        like_cudnn=False,
        function=F.scaled_dot_product_attention,
        **options,
    ):
        def backend(query, key, value, **arguments):
            self.now += 1e-3 * (ms(arguments["attn_mask"]) if callable(ms) else ms)
            self.calls.append((name, query.shape[2]))
            output = function(query, key, value, **arguments)
            if output.requires_grad:
                output.register_hook(lambda _: setattr(self, "now", self.now + 1e-3 * backward))
            return output

        attnsel.register_backend(name, backend, **options)
        if like_cudnn:
            plain = registry.backend_named(name)
            kernel = dataclasses.replace(plain.load(None, None), plans_lengths=True)
            registry._backends[name] = dataclasses.replace(plain, load=lambda *_: kernel)
