"""One of the gloo processes of test_distributed.py. It prints a line for each case that holds."""

import copy
import datetime
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist
from custom_models import Net, assert_close, step, step_with_scaled_query
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models import attention_dispatch
from support import ScaledQuery, error, math_attention, scaled_query
from tiny_models import MODELS, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import attnsel


def wrapped(model, kind):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block.attn if kind == "fsdp_layers" else block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def unsharded(tensors):
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in tensors]


def data_parallel(kind, order):
    torch._dynamo.reset()
    model = Net()
    model.reentrant = False
    if order == "before":
        attnsel.set_backend(model, "x2")
    if order == "compiled":
        for block in model.blocks:
            block.compile(backend="aot_eager")
    model, plain = wrapped(model, kind), wrapped(Net(), kind)
    if order != "before":
        attnsel.set_backend(model, "x2")
    for factor in (2, 1, 3):
        assert_close(unsharded(step(model)), unsharded(step_with_scaled_query(plain, factor)))
        attnsel.reset_backend(model) if factor == 2 else attnsel.set_backend(model, "x3")


def ranks_that_measure_differently():
    def slow_on_one_rank(*tensors, **options):
        time.sleep(0.02 * dist.get_rank())
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)

    attnsel.register_backend("uneven", slow_on_one_rank)
    model = nn.parallel.DistributedDataParallel(Net())
    attnsel.set_backend(model, "auto")
    if dist.get_rank() == 0:  # as when one rank samples alone
        with torch.no_grad():
            model.module(torch.randn(1, 300, 8))
    for _ in range(2):
        assert_close(step(model), step(Net()))


def parallel_config(**degrees):
    config = ContextParallelConfig(**degrees)
    mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    parallel = ParallelConfig(context_parallel_config=config)
    parallel.setup(dist.get_rank(), dist.get_world_size(), torch.device("cpu"), mesh=mesh)
    return parallel


class Sharded(nn.Module):
    class Processor:
        _parallel_config = None

    def __init__(self, **degrees):
        super().__init__()
        self.processor = self.Processor()
        self.processor._parallel_config = parallel_config(**degrees)

    def forward(self, *tensors):
        config = self.processor._parallel_config
        return attention_dispatch.dispatch_attention_fn(*tensors, parallel_config=config)


def context_parallel(kind, backend, compiled=False):
    def own_part(x, dim=1):
        return x.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]

    torch.manual_seed(0)
    uneven, training = kind == "ring_anything", backend != "int8"
    degrees = {"unified": {"ring_degree": 2, "ulysses_degree": 2}}.get(
        kind, {f"{kind.split('_')[0]}_degree": 2} | ({kind: True} if uneven else {})
    )
    *whole, gradient = torch.randn(4, 2, 41 if uneven else 40, 4, 64).bfloat16()
    mask = None if uneven else torch.rand(2, 1, 1, 40) < 0.7
    layer = Sharded(**degrees)
    attnsel.set_backend(layer, backend)
    if compiled:
        layer.compile(backend="aot_eager")
    local = [own_part(x).clone().requires_grad_(training) for x in whole]
    whole = [x.requires_grad_() for x in whole]
    expected = math_attention(*(x.transpose(1, 2) for x in whole), mask).transpose(1, 2)
    for given in [None] if uneven else [mask, own_part(mask, 3)]:
        output = layer(*local, given)
        assert error(output, own_part(expected)) < 0.016
    if training:
        actual = torch.autograd.grad(output, local, own_part(gradient))
        wanted = torch.autograd.grad(expected, whole, gradient.double())
        assert max(map(error, actual, map(own_part, wanted))) < 0.016
    assert list(attnsel.report(layer).calls) == [backend]
    attnsel.reset_backend(layer)


def whole_model(name, kind):
    template = attention_dispatch._templated_context_parallel_attention
    plain, inputs = MODELS[name]()
    if name == "flux":  # its text is split too, so it must be even
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:, :6]
        inputs["txt_ids"] = inputs["txt_ids"][:6]
    model = copy.deepcopy(plain)
    with ScaledQuery(2):
        expected = run(plain, inputs)
    attnsel.set_backend(model, "x2")
    model.enable_parallelism(config=ContextParallelConfig(**{f"{kind}_degree": 2}))
    model.enable_gradient_checkpointing()
    output = run(model, inputs)
    assert error(output, expected) < 1e-5
    gradients = []
    for each, result in ((model, output), (plain, expected)):
        result.square().sum().backward()
        found = [p.grad for n, p in each.named_parameters() if "attn" in n and p.grad is not None]
        gradients.append(torch.cat([x.flatten() for x in found]))
    dist.all_reduce(gradients[0])
    assert error(*gradients) < 1e-4
    with torch.no_grad(), attnsel.use_backend(model, "sdpa"):
        assert all(error(run(model, inputs), run(plain, inputs)) < 1e-5 for _ in range(2))
    del output, result
    attnsel.reset_backend(model)
    assert attention_dispatch._templated_context_parallel_attention is template


WRAPPERS, ORDERS = ("ddp", "fsdp_blocks", "fsdp_layers"), ("before", "after", "compiled")
CASES = {
    2: [
        *((data_parallel, kind, order) for kind in WRAPPERS for order in ORDERS),
        *((whole_model, name, kind) for name in ("flux", "wan") for kind in ("ulysses", "ring")),
        *((context_parallel, k, b) for k in ("ulysses", "ring") for b in ("flash", "math", "int8")),
        (context_parallel, "ulysses", "flash", True),
        (context_parallel, "ring", "flash", True),
        (context_parallel, "ring_anything", "flash"),
        (ranks_that_measure_differently,),
    ],
    4: [(context_parallel, "unified", "flash")],
}  # fmt: skip


def label(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


if __name__ == "__main__":
    rank, ranks, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", store, timeout, ranks, rank)
    attnsel.register_backend("x2", scaled_query(2))
    attnsel.register_backend("x3", scaled_query(3))
    for case in CASES[ranks]:
        try:
            case[0](*case[1:])
            print(label(case), flush=True)
        except Exception:
            print(f"{label(case)} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
    dist.destroy_process_group()
