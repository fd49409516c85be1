"""Trains a small transformer on quack, Triton and torch.compile. It needs an H100 or newer.

It knows nothing of kernelcache. Run it twice:

    kernelcache run --summary -- python examples/transformer/train.py
"""

import quack
import torch
from quack.linear import linear_func
from swiglu import SwiGLU
from torch import nn

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 4096, 512, 8, 2, 4, 256


@torch.compile
def rotate(x, angles):
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


@torch.compile
def causal(scores):
    at = torch.arange(LENGTH, device=scores.device)
    return (scores.float() * (WIDTH // HEADS) ** -0.5).masked_fill(at > at[:, None], -1e9)


def matrix(rows, columns):
    return nn.Parameter((torch.randn(rows, columns) * columns**-0.5).bfloat16())


def linear(x, weight):
    return linear_func(x, weight, tuned=False)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ParameterList(torch.ones(WIDTH) for _ in range(2))
        self.query, self.key, self.value, self.out = (matrix(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up = matrix(4 * WIDTH, WIDTH), matrix(4 * WIDTH, WIDTH)
        self.down = matrix(WIDTH, 4 * WIDTH)

    def forward(self, x, angles):
        normed = quack.rmsnorm(x, self.norms[0])
        q, k, v = (
            linear(normed, weight).view(BATCH, LENGTH, HEADS, -1).transpose(1, 2)
            for weight in (self.query, self.key, self.value)
        )
        scores = causal(rotate(q, angles) @ rotate(k, angles).mT)
        attention = quack.softmax(scores.reshape(-1, LENGTH)).view(scores.shape).to(v.dtype)
        x = x + linear((attention @ v).transpose(1, 2).reshape(-1, WIDTH), self.out)
        normed = quack.rmsnorm(x, self.norms[1])
        hidden = SwiGLU.apply(linear(normed, self.gate), linear(normed, self.up))
        return x + linear(hidden, self.down)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = matrix(VOCABULARY, WIDTH), matrix(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = nn.Parameter(torch.ones(WIDTH))
        speeds = 10000 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        self.register_buffer("angles", torch.outer(torch.arange(LENGTH), speeds))

    def forward(self, tokens, targets):
        x = nn.functional.embedding(tokens.flatten(), self.embedding)
        for layer in self.layers:
            x = layer(x, self.angles)
        logits = linear(quack.rmsnorm(x, self.norm), self.head)
        return quack.cross_entropy(logits, targets.flatten())


def main():
    print("imported", flush=True)
    torch.manual_seed(0)
    model = Transformer().to("cuda")
    text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1)).to("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    print("model built", flush=True)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        loss = model(text[:, :-1], text[:, 1:])
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
