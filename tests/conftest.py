import dataclasses
import functools
import gc
import importlib.util
import os
import sys

import pytest
import quick_interpreter
import torch
from hypothesis import HealthCheck, settings

# The same examples in every run, however busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Triton reads this when it is imported, so it is set before anything imports attnsel.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    quick_interpreter.speed_up()


def pytest_configure(config):
    """Parallel workers, and the programs that they start, get one core each."""
    if getattr(config.option, "numprocesses", None):
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
            os.environ.setdefault(name, "1")


def pytest_collection_modifyitems(items):
    gc.freeze()  # or every collection would walk all the imported libraries
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch, tmp_path):
    from attnsel.adapters import registry
    from attnsel.core.cache import clear_caches

    for name in [name for name in os.environ if name.startswith("ATTNSEL_")]:
        if not name.startswith("ATTNSEL_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ATTNSEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    monkeypatch.setattr(registry, "_names", dict(registry._names))
    clear_caches()
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # the workers share one GPU
    assert torch._C._len_torch_function_stack() == 0, "a TorchFunctionMode leaked"
    assert sys.getprofile() is None, "a profile function leaked"


@pytest.fixture
def every_call_large(monkeypatch):
    """Treat the tests' small calls as large ones."""
    from attnsel.planning import candidates

    monkeypatch.setattr(candidates, "LARGE_CALL", dict.fromkeys(candidates.LARGE_CALL, 0))


@pytest.fixture
def plain_int8(monkeypatch):
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        importlib.import_module("plain_int8").install(monkeypatch.setattr)


@pytest.fixture
def clock(monkeypatch):
    from fake_clock import Clock

    from attnsel.adapters import registry, sdpa
    from attnsel.core.call import Passes
    from attnsel.planning.autotune import timing

    def load_slow_sdpa(platform, spec):
        def run(forward, call):
            clock.now += 0.01
            return forward(call)

        def bind(spec):
            return Passes(functools.partial(run, kernel.bind(spec).forward))

        kernel = sdpa.BACKEND.load(platform, spec)
        return dataclasses.replace(kernel, bind=bind)

    clock = Clock()
    registry._backends["sdpa"] = dataclasses.replace(sdpa.BACKEND, load=load_slow_sdpa)
    monkeypatch.setattr(timing, "time", clock)
    return clock


@pytest.fixture
def provided(monkeypatch):
    """All three packages, provided for this test alone."""
    import attnsel
    from attnsel.adapters import real_modules
    from attnsel.integrations.provided.modules import _MODULES
    from attnsel.routing import discovery

    real = {name: real_modules.try_import(name) for name in _MODULES}
    monkeypatch.setattr(real_modules, "_hidden", {})
    monkeypatch.setattr(discovery, "_ATTENTION_NAMES", set(discovery._ATTENTION_NAMES))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    attnsel.provide("flash_attn", "sageattention", "xformers")
    yield {name: sys.modules[name] for name in _MODULES}
    discovery._names_in.cache_clear()
    for name in [name for name in sys.modules if name.startswith("flash_attn.")]:
        if name not in real and getattr(sys.modules[name], "__file__", None) is None:
            del sys.modules[name]
    for name, module in real.items():
        del sys.modules[name]
        if not isinstance(module, BaseException):
            sys.modules[name] = module


@pytest.fixture
def marked_backends():
    """Backends x2 and x3, which scale the query so that a missed call changes the gradients."""
    from support import scaled_query

    import attnsel

    attnsel.register_backend("x2", scaled_query(2))
    attnsel.register_backend("x3", scaled_query(3))
    torch._dynamo.reset()
