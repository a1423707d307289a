"""One of the gloo processes of test_distributed.py. It prints a line for each case that holds."""

import copy
import datetime
import os
import sys
import time
import traceback
from unittest import mock

import plain_int8
import torch
import torch.distributed as dist
from custom_models import Net, assert_close, step, step_with_scaled_query
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models import attention_dispatch
from support import LOSSY_ERROR, ScaledQuery, error, math_attention, scaled_query
from tiny_models import MODELS, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.dispatch import ring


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


def kept_outputs_in(kind):
    def gradients(where):
        model = Net()
        model.reentrant = False
        attnsel.set_backend(model, "sdpa", keep_outputs=where)
        return unsharded(step(wrapped(model, kind))), sum(attnsel.report(model).reused.values())

    (plain, _), (keeping, reused) = gradients(False), gradients("host")
    assert all(map(torch.equal, plain, keeping)) and reused == 2


def a_ring_runs_each_blocks_backward_once():
    layer, local = Sharded(ring_degree=2), torch.randn(3, 1, 8, 1, 16).bfloat16().requires_grad_()
    attnsel.set_backend(layer, "flash")
    output = layer(*local, None)
    with torch.profiler.profile() as profile:
        output.sum().backward()
    kernels = [x.name.endswith("backward") for x in profile.events() if "::_scaled_dot" in x.name]
    assert kernels == [True, True]
    attnsel.reset_backend(layer)


def int8_train_in(kind):
    def gradients(model, rank):
        x = torch.randn(1, 70, 8, generator=torch.Generator().manual_seed(rank))
        with torch.autocast("cpu", torch.bfloat16):
            model(x).float().square().sum().backward()
        return torch.cat([x.flatten() for x in unsharded([p.grad for p in model.parameters()])])

    model, plain = wrapped(Net(), kind), wrapped(Net(), kind)
    attnsel.set_backend(model, "int8_train", training=True)
    assert 0 < error(*(gradients(each, dist.get_rank()) for each in (model, plain))) < 0.03
    assert attnsel.report(model).calls == {"int8_train": 2}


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

    def forward(self, *tensors, **options):
        config = self.processor._parallel_config
        return attention_dispatch.dispatch_attention_fn(*tensors, **options, parallel_config=config)


def own_part(x, dim=1):
    return x.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


def context_parallel(kind, backend, compiled=False):
    torch.manual_seed(0)
    uneven, training = kind == "ring_anything", backend != "int8"
    degrees = {"unified": {"ring_degree": 2, "ulysses_degree": 2}}.get(
        kind,
        {f"{kind.split('_')[0]}_degree": dist.get_world_size()} | ({kind: True} if uneven else {}),
    )
    *whole, gradient = torch.randn(4, 2, 41 if uneven else 40, 4, 64).bfloat16()
    mask = None if uneven else torch.rand(2, 1, 1, 40) < 0.7
    layer = Sharded(**degrees)
    attnsel.set_backend(layer, backend)
    if compiled:
        layer.compile(backend="aot_eager", fullgraph=kind != "ulysses")
    local = [own_part(x).clone().requires_grad_(training) for x in whole]
    whole = [x.requires_grad_() for x in whole]
    expected = math_attention(*(x.transpose(1, 2) for x in whole), mask).transpose(1, 2)
    for given in [None] if uneven else [mask, own_part(mask, 3)]:
        output = layer(*local, given)
        assert error(output, own_part(expected)) < LOSSY_ERROR.get(backend, 0.016)
    if training:
        actual = torch.autograd.grad(output, local, own_part(gradient))
        wanted = torch.autograd.grad(expected, whole, gradient.double())
        assert max(map(error, actual, map(own_part, wanted))) < LOSSY_ERROR.get(backend, 0.016)
    assert list(attnsel.report(layer).calls) == [backend]
    attnsel.reset_backend(layer)


def ring_against_float64(case):
    """Four ranks, with an odd number of heads."""
    torch.manual_seed(0)
    *whole, gradient = torch.randn(4, 2, 24, 5, 16)
    kept = torch.arange(24) < torch.tensor([7, 20])[:, None, None, None]  # some blocks are empty
    masks = {
        "additive": torch.zeros(kept.shape).masked_fill(~kept, -10000),
        "bias": torch.randn(2, 1, 1, 24),
        "dense": torch.rand(2, 5, 24, 24) < 0.1,  # some rows are empty
    }
    mask = masks.get(case, kept)
    layer, local = Sharded(ring_degree=4), [own_part(x).clone().requires_grad_() for x in whole]
    attnsel.set_backend(layer, "sdpa", mask="padding" if case == "additive" else None)
    call = (*local, own_part(mask, 2) if case == "dense" else mask)
    with torch.autocast("cpu", enabled=case == "autocast"):
        if "reentrant" in case:
            output = checkpoint(layer, *call, use_reentrant=case == "reentrant")
        else:
            output = layer(*call)
    assert attnsel.report(layer).calls == {"sdpa": 1}
    attnsel.set_backend(layer, "x2")  # the backward stays with its forward
    if case == "reused-mask":
        mask = mask.clone()
        kept.fill_(True)
    output.backward(own_part(gradient))
    whole = [x.requires_grad_() for x in whole]
    expected = math_attention(*(x.transpose(1, 2) for x in whole), mask).transpose(1, 2)
    expected.backward(gradient)
    pairs = zip(
        [output, *(x.grad for x in local)], [expected, *(x.grad for x in whole)], strict=True
    )
    assert max(error(x, own_part(y)) for x, y in pairs) < (0.016 if case == "autocast" else 1e-5)
    assert output.dtype == (torch.bfloat16 if case == "autocast" else torch.float32)
    attnsel.reset_backend(layer)


def a_lossy_ring_mends_its_blocks():
    torch.manual_seed(0)
    whole = torch.randn(3, 1, 512, 2, 64).bfloat16()
    whole[0, :, :, 1] *= 100
    layer = Sharded(ring_degree=2)
    attnsel.set_backend(layer, "int8")
    output = layer(*map(own_part, whole), None)
    expected = own_part(math_attention(*whole.transpose(2, 3)).transpose(1, 2))
    assert error(output[:, :, 1], expected[:, :, 1]) < 0.004
    assert attnsel.report(layer).redone == {"Sharded": 2}
    attnsel.reset_backend(layer)


def grouped_heads(kind):
    torch.manual_seed(0)
    whole = [torch.randn(1, 24, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    local, layer = [own_part(x).detach().requires_grad_() for x in whole], Sharded(**{kind: 2})
    expected = math_attention(*(x.transpose(1, 2) for x in whole), enable_gqa=True).transpose(1, 2)
    with attnsel.use_backend(layer, "auto"):
        output = layer(*local, enable_gqa=True)
    actual = [output, *torch.autograd.grad(output, local, output.detach())]
    wanted = [expected, *torch.autograd.grad(expected, whole, expected.detach())]
    assert max(map(error, actual, map(own_part, wanted))) < 1e-5


def shards_held(backend):
    """At the peak of a forward and after it, in shards of K and V, with the rank's own."""
    query = torch.randn(1, 1, 4, 64, requires_grad=True)
    key, value = (torch.randn(1, 4096, 4, 64, requires_grad=True) for _ in range(2))
    layer = Sharded(ring_degree=4)
    with attnsel.use_backend(layer, backend):
        layer(query, key, value)
        with torch.profiler.profile(profile_memory=True) as profile:
            output = layer(query, key, value)
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    events.sort(key=lambda each: each.start_ns())
    held = 1 + torch.tensor([each.nbytes() for each in events]).cumsum(0) / (2 * key.nbytes)
    assert output.requires_grad
    return float(held.max()), float(held[-1])


def a_rank_holds_two_shards():
    (peak, saved), gathered = shards_held("sdpa"), shards_held("x2")
    assert peak < 2.01 and saved < 1.01, (peak, saved)
    assert min(gathered) > 4, gathered


def the_next_keys_travel_while_the_kernel_runs():
    events, start = [], ring.start_shift

    def start_shift(*args):
        events.append("send")
        wait = start(*args)
        return lambda: events.append("wait") or wait()

    layer = Sharded(ring_degree=4)
    with attnsel.use_backend(layer, "sdpa"), mock.patch.object(ring, "start_shift", start_shift):
        layer._attnsel.observer = lambda *_: events.append("kernel")
        layer(*torch.randn(3, 1, 8, 1, 16))
        layer._attnsel.observer = None
    assert events == ["send", "kernel", "wait"] * 3 + ["kernel"]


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
RING_CASES = ("additive", "bias", "dense", "autocast", "reentrant", "non-reentrant", "reused-mask")
CASES = {
    2: [
        *((data_parallel, kind, order) for kind in WRAPPERS for order in ORDERS),
        *((whole_model, name, kind) for name in ("flux", "wan") for kind in ("ulysses", "ring")),
        *((context_parallel, "ulysses", name) for name in ("flash", "math", "int8")),
        (context_parallel, "ring", "math"),
        *((grouped_heads, kind) for kind in ("ring_degree", "ulysses_degree")),
        (context_parallel, "ulysses", "flash", True),
        (context_parallel, "ring", "flash", True),
        *((int8_train_in, kind) for kind in WRAPPERS[:2]),
        *((kept_outputs_in, kind) for kind in WRAPPERS),
        (a_ring_runs_each_blocks_backward_once,),
        (ranks_that_measure_differently,),
        (a_lossy_ring_mends_its_blocks,),
    ],
    4: [
        *((context_parallel, k, "flash") for k in ("unified", "ring", "ring_anything")),
        *((context_parallel, "ring", name) for name in ("int8", "plain")),
        (context_parallel, "ring_anything", "plain"),
        *((ring_against_float64, each) for each in RING_CASES),
        (a_rank_holds_two_shards,),
        (the_next_keys_travel_while_the_kernel_runs,),
    ],
}  # fmt: skip


def label(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


if __name__ == "__main__":
    rank, ranks, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    plain_int8.install(setattr)
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", store, timeout, ranks, rank)
    attnsel.register_backend("plain", scaled_query(1))  # it has no log-sum-exp
    attnsel.register_backend("x2", scaled_query(2))
    attnsel.register_backend("x3", scaled_query(3))
    for case in CASES[ranks]:
        try:
            case[0](*case[1:])
            print(label(case), flush=True)
        except Exception:
            print(f"{label(case)} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
    dist.destroy_process_group()
