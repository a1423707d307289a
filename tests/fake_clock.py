"""A clock that only a test's backends advance, and which so stands in for their speed."""

import torch.nn.functional as F

import attnsel


class Clock:
    """Backend sdpa takes 10 ms on it."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    def add(
        self, name, ms, backward=0, planning=0, function=F.scaled_dot_product_attention, **options
    ):
        planned = set()

        def backend(query, key, value, **arguments):
            shape = (query.shape, key.shape)
            cost = ms(arguments["attn_mask"]) if callable(ms) else ms
            self.now += 1e-3 * (cost + planning * (shape not in planned))
            planned.add(shape)
            self.calls.append((name, query.shape[2]))
            output = function(query, key, value, **arguments)
            if output.requires_grad:
                output.register_hook(lambda _: setattr(self, "now", self.now + 1e-3 * backward))
            return output

        attnsel.register_backend(name, backend, **options)
