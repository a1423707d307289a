"""Small models written the ways that trainers write them, none of which knows of attnsel."""

import torch
import torch.nn.functional as F
from support import ScaledQuery
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported
from torch.utils.checkpoint import checkpoint

import attnsel

INPUT = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(1))


def helper(x):
    return F.scaled_dot_product_attention(x, x, x)


class Layer(nn.Module):
    def forward(self, *tensors, **options):
        return F.scaled_dot_product_attention(*tensors, **options)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(F.scaled_dot_product_attention(q, q, q)[:, 0])


class Imported(Direct):
    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(imported(query=q, key=q, value=q)[:, 0])


class ThroughHelper(Direct):
    def forward(self, x):
        return self.out(helper(self.qkv(x)[:, None])[:, 0])


class Operation:
    def default(self):
        return DEFAULT_OPERATION  # a cycle, which the search for SDPA must survive

    def apply(self, x):
        return helper(x)


DEFAULT_OPERATION = Operation()


class ThroughObject(Direct):
    def __init__(self):
        super().__init__()
        self.operation = Operation()

    def forward(self, x):
        return self.out(self.operation.apply(self.qkv(x)[:, None])[:, 0])


class ByName(Direct):
    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(getattr(F, "scaled_dot_product_attention")(q, q, q)[:, 0])  # noqa: B009


class Nested(Direct):
    def __init__(self):
        super().__init__()
        self.inner = Direct()

    def forward(self, x):
        return super().forward(self.inner(x))


class CheckpointsMethod(Direct):
    reentrant = None

    def _forward(self, x):
        return self.out(helper(self.qkv(x)[:, None])[:, 0])

    def forward(self, x):
        if self.reentrant is None:
            return self._forward(x)
        return checkpoint(self._forward, x, use_reentrant=self.reentrant)


class CheckpointsFunction(Direct):
    reentrant = False

    def forward(self, x):
        return self.out(
            checkpoint(helper, self.qkv(x)[:, None], use_reentrant=self.reentrant)[:, 0]
        )


class BreaksGraph(Direct):
    def forward(self, x):
        q = self.qkv(x)[:, None]
        torch._dynamo.graph_break()
        return self.out(helper(q)[:, 0])


class Masked(Direct):
    mask = None
    dropout = 0.0

    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(F.scaled_dot_product_attention(q, q, q, self.mask, self.dropout)[:, 0])


class CallsAttnsel(Direct):
    backend = "auto"

    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(attnsel.attention(q, q, q, backend=self.backend)[:, 0])


class MultiHead(nn.Module):
    need_weights = False

    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.heads(x, x, x, need_weights=self.need_weights)[0]


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(8), attention()

    def forward(self, x):
        return x + self.attn(self.norm(x))


class Net(nn.Module):
    reentrant = None

    def __init__(self, attention=Direct, depth=2, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(attention) for _ in range(depth))
        for block in self.blocks:
            vars(block.attn).update(settings)

    def forward(self, x):
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def loss_of(model):
    model.zero_grad()
    return model(INPUT.clone().requires_grad_()).float().sin().sum()


def gradients(model, loss):
    loss.backward()
    return [loss.detach(), *(p.grad.clone() for p in model.parameters())]


def step(model):
    return gradients(model, loss_of(model))


def step_with_scaled_query(model, factor=2):
    with ScaledQuery(factor):
        loss = loss_of(model)
    return gradients(model, loss)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
