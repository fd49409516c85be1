"""Models with small random configs: cold, warm on a new host, and eager.

A name is an architecture of transformers, or "timm" for its ViT, or "diffusers" for its UNet.
"""

import functools
import json
import math
import operator
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forks

_DECODERS = """llama qwen2 qwen3 mistral gemma gemma2 phi phi3 gpt2 gpt_neox opt bloom olmo2 granite
    cohere"""
HEADS = {
    **dict.fromkeys(_DECODERS.split(), "AutoModelForCausalLM"),
    **dict.fromkeys(("bert", "roberta", "distilbert"), "AutoModelForMaskedLM"),
    **dict.fromkeys(("t5", "bart"), "AutoModelForSeq2SeqLM"),
    **dict.fromkeys(("vit", "convnext"), "AutoModelForImageClassification"),
}
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "word_embed_proj_dim", "embedding_size"), 16),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "hidden_dim", "d_ff"), 24),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 24),
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "vocab_size": 32,
    "head_dim": 8,
    "d_kv": 8,
    "image_size": 32,
    "use_cache": False,
}
_OWN = {
    "t5": {"decoder_start_token_id": 0},
    "convnext": {"num_stages": 1, "depths": [1], "hidden_sizes": [8]},
}


def of_transformers(name):
    import torch
    import transformers

    usual = transformers.AutoConfig.for_model(name)
    sizes = {field: value for field, value in _SMALL.items() if hasattr(usual, field)}
    config = transformers.AutoConfig.for_model(name, **sizes, **_OWN.get(name, {}))
    model = getattr(transformers, HEADS[name]).from_config(config)
    inputs = {"input_ids": (tokens := torch.randint(1, 32, (2, 6))), "labels": tokens}
    if "Image" in HEADS[name]:
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
    return model, inputs, lambda output: (output.loss, output.logits)


def of_timm(_):
    import timm
    import torch

    sizes = {"depth": 1, "embed_dim": 12, "img_size": 32, "num_classes": 3}
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    return model, {"x": torch.randn(2, 3, 32, 32)}, lambda output: (output.square().mean(), output)


def of_diffusers(_):
    import diffusers
    import torch

    # With torch's own kernels in its graph, this model gives NaN even without kernelcache.
    torch._inductor.config.fallback_by_default = False
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "attention_head_dim": 4}
    model = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks, **sizes)
    inputs = {"sample": torch.randn(1, 3, 8, 8), "timestep": torch.tensor([3])}
    return model, inputs, lambda output: (output.sample.square().mean(), output.sample)


def step(name, device="cpu"):
    """The loss, the outputs and every gradient, compiled and eager."""
    import torch

    torch.manual_seed(0)
    make = {"timm": of_timm, "diffusers": of_diffusers}.get(name, of_transformers)
    model, inputs, loss_and_values = make(name)
    model.eval().to(device)
    inputs, found = {field: tensor.to(device) for field, tensor in inputs.items()}, []
    for function in (torch.compile(model), model):
        model.zero_grad()
        (results := loss_and_values(function(**inputs)))[0].backward()
        gradients = [one.grad for one in model.parameters() if one.grad is not None]
        found.append(torch.cat([t.flatten() for t in (*results, *gradients)]))
    return [tensor.tolist() for tensor in found]


def on_a_host(base, host, names):
    forks.warm_up(base / host)
    import transformers.modeling_utils  # noqa: F401

    for name in names:
        run = forks.in_a_fork(functools.partial(step, name), base / "cache")
        (base / f"{host}-{name}.json").write_text(json.dumps(vars(run)))


def on_a_gpu(base, host, name):
    """With Inductor's real kernels. CUDA does not survive a fork, so each model has a process."""
    home = base / f"{host}-{name}"
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(home), "TRITON_CACHE_DIR": f"{home}/triton"}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import kernelcache

    kernelcache.enable()
    import torch

    torch.backends.cudnn.allow_tf32 = False  # or eager mode would round differently
    found = forks.observed(functools.partial(step, name, "cuda"), base / "cache", {})
    (base / f"{home.name}.json").write_text(json.dumps({"error": "", "warnings": [], **found}))


def compare(search, names, *, is_on_gpu):
    names = names or list(HEADS)
    groups = [["--cuda", name] for name in names] if is_on_gpu else [names]
    for seed, host in enumerate(("cold", "warm")):  # each with its own order of sets
        commands = [[sys.executable, __file__, search.base, host, *group] for group in groups]
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(functools.partial(subprocess.run, env=env, check=True), commands))
    # A GPU adds some gradients up in any order.
    are_equal = _are_close if is_on_gpu else operator.eq
    for name in names:
        cold, warm = (
            json.loads((search.base / f"{host}-{name}.json").read_text())
            for host in ("cold", "warm")
        )
        search.counts["architectures"] += 1
        search.counts["architectures that skip every trace"] += not warm["traced"]
        if warm["traced"] or search.is_verbose:
            print(name, cold["events"], warm["events"], sep="\n    ", flush=True)
        if error := cold["error"] or warm["error"]:
            search.problem("failed", name, error[-1500:])
        elif not are_equal(warm["result"][0], cold["result"][0]) or not _are_close(*warm["result"]):
            search.problem("wrong", name, warm["events"])
        if warnings := cold["warnings"] + warm["warnings"]:
            search.problem("warned", name, warnings)


def _are_close(compiled, eager):
    pairs = zip(compiled, eager, strict=True)
    return all(math.isclose(one, other, rel_tol=1e-3, abs_tol=1e-4) for one, other in pairs)


if __name__ == "__main__":
    if sys.argv[3] == "--cuda":
        on_a_gpu(Path(sys.argv[1]), sys.argv[2], sys.argv[4])
    else:
        on_a_host(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
