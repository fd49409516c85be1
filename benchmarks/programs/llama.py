"""Two training steps of a Hugging Face Llama under torch.compile."""

import os
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

imported = time.time()
if os.environ.get("MEGA_LOAD"):
    torch.compiler.load_cache_artifacts(Path(os.environ["MEGA_LOAD"]).read_bytes())
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=8192,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=6,
    num_attention_heads=8,
    num_key_value_heads=4,
    use_cache=False,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16()
    ids = torch.randint(8192, (4, 512))
step = model if os.environ.get("EAGER") else torch.compile(model, mode=os.environ.get("MODE"))
for _ in range(2):
    loss = step(input_ids=ids, labels=ids).loss
    loss.backward()
print("RESULT", imported, round(loss.item(), 2))
if os.environ.get("MEGA_SAVE"):
    Path(os.environ["MEGA_SAVE"]).write_bytes(torch.compiler.save_cache_artifacts()[0])
