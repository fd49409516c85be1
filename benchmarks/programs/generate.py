"""Hugging Face's `generate` with a static cache, which compiles its step with CUDA graphs."""

import os
import time
from pathlib import Path

import torch
from transformers import CompileConfig, Qwen3Config, Qwen3ForCausalLM

imported = time.time()
if os.environ.get("MEGA_LOAD"):
    torch.compiler.load_cache_artifacts(Path(os.environ["MEGA_LOAD"]).read_bytes())
torch.manual_seed(0)
config = Qwen3Config(
    vocab_size=8192,
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=int(os.environ.get("LAYERS", "8")),
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=64,
)
device, compiling = "cuda" if torch.cuda.is_available() else "cpu", CompileConfig()
compiling._compile_all_devices = True  # or it stays eager on a CPU
model = Qwen3ForCausalLM(config).to(device).eval()
tokens = model.generate(
    torch.randint(8192, (1, 32)).to(device),
    max_new_tokens=8,
    do_sample=False,
    cache_implementation="static",
    compile_config=compiling,
    disable_compile=bool(os.environ.get("EAGER")),
)
print("RESULT", imported, tokens.sum().item())
if os.environ.get("MEGA_SAVE"):
    Path(os.environ["MEGA_SAVE"]).write_bytes(torch.compiler.save_cache_artifacts()[0])
