"""Names, and rejections on machines that are described by hand."""

import enum
import pickle
import re
from dataclasses import replace

import pytest
import torch

import attnsel
from attnsel import Gpu, Limits, Package, Platform
from attnsel.adapters.registry import parse_names
from attnsel.core.spec import CallSpec, MaskSpec, Switches
from attnsel.planning.policy import fixed_order

EVERY_PACKAGE = {"flash-attn": "2.8.3", "flash-attn-3": "3.0.0", "flash-attn-4": "4.0.0b43",
                 "xformers": "0.0.35", "sageattention": "2.2.0", "triton": "3.6.0",
                 "comfy-kitchen": "0.2.44", "sageattn3": "1.0.0"}  # fmt: skip


def machine(name, capability, packages=EVERY_PACKAGE, **changes):
    installed = [Package(*each) for each in packages.items()]
    facts = {"accelerator": "cuda", "runtime": "12.8", "cudnn": (9, 10), "torch_flash": True}
    return Platform(gpus=[Gpu(name, capability)], packages=installed, **facts | changes)


def fork(capability, release):
    return machine("GPU", capability, {"sageattention": f"2.2.0+cu128torch2.9.1.post{release}"})


H100 = machine("H100", (9, 0))
WINDOWS = machine("GeForce RTX 4090", (8, 9), {}, os="windows", torch_flash=False)
TURING = machine("GeForce RTX 2080", (7, 5))
BLACKWELL = machine("GeForce RTX 5090", (12, 0))
ROCM = machine("Radeon RX 7900", (11, 0), accelerator="rocm", cudnn=None)
LONG = CallSpec(*[(1, 1, 4096, 64)] * 3)
ANYWHERE = {"sdpa", "math", "fp32"}
NAMES = [backend.name for backend in attnsel.backends()]


def subjects(name, platform=H100, **call):
    return [each.subject for each in attnsel.check(name, platform=platform, **call)]


@pytest.mark.parametrize(
    ("platform", "usable"),
    [
        (H100, set(NAMES) - {"sage3"}),
        (WINDOWS, {"cudnn", "efficient"}),
        (TURING, {"efficient", "xformers", "kitchen"}),
        (machine("GeForce RTX 3090", (8, 6)), set(NAMES) - {"int8_fp8", "sage3"}),
        (BLACKWELL, set(NAMES) - {"flash3"}),
        (machine("B200", (10, 0)), set(NAMES) - {"flash3", "sage", "sage3"}),
        (ROCM, {"efficient", "flash", "sdpa_flash", "xformers", "kitchen", "flex"}),
        (Platform(os="darwin", accelerator="mps"), set()),
        (Platform(), {"flash", "sdpa_flash"}),
    ],
)
def test_what_each_machine_can_run(platform, usable):
    assert {name for name in NAMES if not subjects(name, platform)} == usable | ANYWHERE


def test_every_reason_is_given_with_its_values_and_a_fix():
    call = {"dtype": torch.float32, "mask": True, "training": True, "head_dim": 160}
    rejections = attnsel.check("sage", platform=replace(TURING, packages=()), **call)
    assert [each.reason for each in rejections] == [
        "GeForce RTX 2080 (sm75) is too old; sage needs sm80 or later.",
        "query, key and value are float32 and autocast is off; sage needs float16 or bfloat16.",
        "the head dim is 160; sage takes at most 128 here.",
        "there is a mask that may be more than key padding or blocks; sage takes no other.",
        "gradients are needed; sage has no backward here.",
        "sageattention is not installed.",
    ]
    assert all(each.backend == "sage" and each.fix for each in rejections)


@pytest.mark.parametrize(
    ("name", "platform", "call", "expected"),
    [
        ("flash", H100, {"mask": True}, ["mask"]),
        ("flash", H100, {"mask": "padding", "training": True, "head_dim": 256}, []),
        ("flash", H100, {"dtype": torch.float32}, ["dtype"]),
        ("flash", replace(H100, autocast="bfloat16"), {"dtype": torch.float32}, []),
        ("flash", replace(H100, autocast="bfloat16"), {"dtype": torch.float64}, ["dtype"]),
        ("int8", H100, {"training": True}, ["training"]),
        ("int8", machine("A100", (8, 0), {"triton": "3.2.0"}), {}, ["package"]),
        ("cudnn", H100, {"head_dim": 256}, ["head_dim"]),
        ("cudnn", replace(H100, cudnn=(9, 23)), {"head_dim": 256}, []),
        ("cudnn", replace(H100, cudnn=(8, 9)), {}, ["package"]),
        ("efficient", TURING, {"dtype": torch.bfloat16}, ["dtype"]),
        ("xformers", BLACKWELL, {"dtype": torch.float32, "mask": True}, ["dtype", "mask"]),
        ("xformers", machine("RTX 5090", (12, 0), {"xformers": "0.0.32.post2"}), {}, ["package"]),
        (
            "xformers",
            machine("RTX 5090", (12, 0), {"xformers": "0.0.33+5d4b92a.d20251029"}),
            {},
            [],
        ),
        ("xformers", machine("RTX 4090", (8, 9), {"xformers": "0.0.31"}), {}, []),
        ("efficient", ROCM, {"head_dim": 512}, []),
        ("xformers", ROCM, {"dtype": torch.float32}, ["dtype"]),
        ("flash4", machine("GeForce RTX 4090", (8, 9)), {"training": True}, ["training"]),
        ("flash", replace(TURING, gpus=TURING.gpus + H100.gpus), {}, []),
        (["sage", "flash"], H100, {"mask": True}, ["mask", "mask"]),
        (["sage", "cudnn"], H100, {"mask": True}, []),
        ("sage", machine("T4", (7, 5), {"sageattention": "1.0.6"}), {}, []),
        ("sage", fork((7, 5), 4), {"dtype": torch.float16}, []),
        ("sage", fork((7, 5), 4), {"dtype": torch.bfloat16}, ["dtype"]),
        ("sage", fork((8, 7), 4), {"head_dim": 256}, ["head_dim", "device"]),
        ("sage", fork((8, 7), 5), {"head_dim": 256}, []),
        ("sage", fork((10, 0), 6), {}, []),
        ("sage_fp8_cuda", fork((8, 6), 6), {}, ["device"]),
        ("sage_fp16_cuda", BLACKWELL, {}, []),
        ("sage_fp16_triton", BLACKWELL, {}, ["device"]),
        ("sage_fp16_triton", machine("A100", (8, 0), {"sageattention": "1.0.6"}), {}, ["package"]),
        ("sage3", BLACKWELL, {"head_dim": 256}, ["head_dim"]),
        ("fast", TURING, {"mask": True, "training": True}, []),
    ],
)
def test_limits(name, platform, call, expected):
    assert subjects(name, platform, **call) == expected


def test_flash_on_windows_points_to_what_needs_no_install():
    (missing,) = attnsel.check("flash", platform=replace(WINDOWS, torch="2.9.1+cu128"))
    assert "cudnn needs no install" in missing.fix
    broken = Package("flash-attn", "2.8.3", "ImportError: DLL load failed")
    (rejection,) = attnsel.check("flash", platform=replace(WINDOWS, packages=[broken]))
    assert "2.8.3 is installed but does not load: ImportError: DLL load failed" in rejection.reason
    assert not attnsel.check("flash", platform=replace(H100, packages=[broken]))


@pytest.mark.parametrize(
    ("name", "platform", "call", "order"),
    [
        ("auto", H100, LONG, ["sdpa"]),
        ("fast", H100, CallSpec(), ["sdpa"]),
        ("fast", H100, LONG, ["int8_fp8", "int8", "kitchen", "sdpa"]),
        ("fast", BLACKWELL, LONG, ["int8_full", "int8_fp8", "int8", "kitchen", "sdpa"]),
        ("auto", WINDOWS, CallSpec(), ["flash", "cudnn", "sdpa"]),
        ("auto", WINDOWS, CallSpec(mask=MaskSpec("dense")), ["cudnn", "sdpa"]),
        ("auto", WINDOWS, CallSpec(enabled=Switches(cudnn=False)), ["flash", "sdpa"]),
        ("auto", WINDOWS, CallSpec(enabled=Switches(flash=False)), ["cudnn", "sdpa"]),
    ],
)
def test_automatic_order(name, platform, call, order):
    assert [backend.name for backend in fixed_order(name, platform, call)] == order


ALIASES = {
    "sdpa": "native torch pytorch sdp SDPA",
    "cudnn": "_native_cudnn sdpa_cudnn",
    "efficient": "_native_efficient sdpa-efficient",
    "math": "_native_math sdpa_math",
    "flash": "flash_attn flash2 fa2 flash_attention_2 flash_varlen 'Flash-Attn'",
    "sdpa_flash": "_native_flash",
    "flash3": "_flash_3 fa3 flash_attention_3",
    "flash4": "flash_4 fa4 flash_attention_4",
    "sage": "sageattn sage_attn",
    "int8_fp8": "INT8-FP8",
    "kitchen": "comfy_kitchen comfy_kitchen_int8",
    "sage3": "sageattn3 sage_blackwell_hub",
    "sage_fp8_cuda_sm90": "_sage_qk_int8_pv_fp8_cuda_sm90 sageattn_qk_int8_pv_fp8_cuda_sm90",
}


@pytest.mark.parametrize("name", ALIASES)
def test_aliases(name):
    assert {parse_names(alias) for alias in ALIASES[name].split()} == {(name,)}


def test_every_name_that_other_programs_store_is_accepted_or_has_a_stand_in():
    diffusers = """
        flash flash_hub flash_varlen flash_varlen_hub flash_4_hub _flash_3 _flash_varlen_3
        _flash_3_hub _flash_3_varlen_hub aiter flex native _native_cudnn _native_efficient
        _native_flash _native_math _native_npu _native_xla sage sage_hub sage_varlen
        _sage_qk_int8_pv_fp8_cuda _sage_qk_int8_pv_fp8_cuda_sm90 _sage_qk_int8_pv_fp16_cuda
        _sage_qk_int8_pv_fp16_triton xformers comfy_kitchen_int8 comfy_kitchen_sol
        aiter_fa2_hub aiter_sage_hub sage_blackwell_hub
    """
    comfyui = "pytorch sub_quad split sage sage3 flash xformers comfy_kitchen_int8"
    onetrainer = "SDP FLASH CUDNN FLEX SPLIT FLASH_SPLIT"
    for name in f"{diffusers} {comfyui} {onetrainer}".split():
        try:
            parse_names(name)
        except attnsel.AttnselError as error:
            assert parse_names(str(error).partition(". Use ")[2].rstrip("."))


def test_a_name_that_another_program_adds_later_is_told_what_to_do():
    with pytest.raises(attnsel.AttnselError, match=r"Choose from auto, .*register_backend"):
        parse_names("comfy_kitchen_luna")
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    for name in dispatch.AttentionBackendName:
        try:
            parse_names(name)
        except attnsel.AttnselError as error:
            assert re.search(r"\. Use '|Choose from", str(error))


@pytest.mark.parametrize("name", ["flex", "Kitchen", "int8_full", "fast_train", "sparse", "split"])
def test_a_name_that_attnsel_knows_cannot_be_registered(name):
    with pytest.raises(attnsel.AttnselError, match=f"already means .*'my_{name}'"):
        attnsel.register_backend(name, print)


def test_a_kernel_without_an_adapter_can_be_registered_under_its_name():
    ones = torch.ones(1, 1, 4, 8)
    attnsel.register_backend("aiter", lambda q, k, v, **_: v * 2)
    assert torch.equal(attnsel.attention(ones, ones, ones, backend="AITER"), ones * 2)


@pytest.mark.parametrize("name", ["flash", "sage", "int8", "flash3"])
def test_a_card_that_is_too_old_is_sent_to_install_nothing(name):
    bare = replace(TURING, packages=(), os="windows", torch="2.9.1+cu128", torch_flash=False)
    fixes = " ".join(each.fix for each in attnsel.check(name, platform=bare))
    assert fixes
    assert not re.search("install|wheels|cudnn|Use int8", fixes, re.IGNORECASE)


def test_enum_members_stand_for_their_names():
    stored = enum.Enum("Attention", "SDP FLASH CUDNN")
    assert parse_names(list(stored)) == ("sdpa", "flash", "cudnn")


@pytest.mark.parametrize(
    "arguments", [{"dtype": torch.int8}, {"head_dim": 0}, {"mask": "yes"}, {"platform": "windows"}]
)
def test_check_names_a_bad_argument(arguments):
    with pytest.raises(attnsel.AttnselError, match=f"^{next(iter(arguments))} is "):
        attnsel.check("flash", **arguments)


def test_a_platform_cannot_contradict_itself():
    with pytest.raises(attnsel.AttnselError, match="0 GPUs"):
        Platform(accelerator="cuda")


def test_a_refusal_is_a_value_error_that_survives_pickling():
    with pytest.raises(ValueError) as refusal:
        attnsel.attention(*torch.randn(3, 1, 1, 4, 8), backend="flash")
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (str(copy), copy.rejections) == (str(refusal.value), refusal.value.rejections)


def test_a_registered_backend_is_listed_checked_and_replaceable():
    limits = Limits(dtypes=[torch.float32], dense_mask=False)
    attnsel.register_backend(
        "Mine", lambda q, k, v, **_: v * 2, limits=limits, label="My own", exact=False
    )
    mine = attnsel.backends()[-1]
    assert (mine.name, mine.label, mine.exact, mine.available) == ("Mine", "My own", False, True)
    assert subjects("mine", dtype=torch.float16, mask=True, training=True) == [
        "dtype",
        "mask",
        "training",
    ]

    ones = torch.ones(1, 1, 4, 8)
    assert torch.equal(attnsel.attention(ones, ones, ones, backend="mine"), ones * 2)
    attnsel.register_backend("mine", lambda q, k, v, **_: v * 3)
    assert torch.equal(attnsel.attention(ones, ones, ones, backend="mine"), ones * 3)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [("fa2", print, "already means flash"), ("auto", print, "already means"),
     ("a,b", print, "cannot name"), ("mine", None, "needs a function")],
)  # fmt: skip
def test_a_bad_registration_is_refused(name, function, message):
    with pytest.raises(attnsel.AttnselError, match=message):
        attnsel.register_backend(name, function)
    assert [backend.name for backend in attnsel.backends()] == NAMES


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, k, v, **_: (v, None), "returned tuple"),
        (lambda q, k, v, **_: v.detach(), "no gradient"),
    ],
)
def test_a_registered_function_that_breaks_the_contract_is_caught(function, message):
    attnsel.register_backend("mine", function)
    with pytest.raises(attnsel.AttnselError, match=message):
        attnsel.attention(*torch.ones(3, 1, 1, 4, 8, requires_grad=True), backend="mine")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_menu_for_training_enables_only_what_can_train(dtype):
    menu = attnsel.backends(training=True, dtype=dtype)
    for each in menu:
        assert each.rejections == attnsel.check(each.name, training=True, dtype=dtype)
        assert "registered" not in each.description
    assert not any(each.available for each in menu if each.name in ("int8", "sparse"))
