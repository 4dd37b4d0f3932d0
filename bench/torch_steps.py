#!/usr/bin/env python3
"""Times three steps of models.py as PyTorch users write them, under torch.compile. It prints one JSON line.

The models are transformers' GPT-2 with SDPA, and torchvision's ResNet-50 and ViT-B/16, at the same sizes. They compute
in bf16, images are channels-last, and the optimisers are fused. `wall_us` is one step of a warm series.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[], object]
STEPS = 20


def training(loss: Callable[[], Tensor], optimiser: torch.optim.Optimizer, clips: bool = False) -> Step:
    compiled = torch.compile(torch.autocast("cuda", torch.bfloat16)(loss))

    def step() -> None:
        compiled().backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def gpt2_train() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(attn_implementation="sdpa", use_cache=False)).cuda().train()
    tokens = torch.randint(model.config.vocab_size, (4, 1025), device="cuda")
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()
    optimiser = torch.optim.AdamW(model.parameters(), 6e-5, (0.9, 0.95), weight_decay=0.1, fused=True)
    return training(lambda: F.cross_entropy(model(inputs).logits.flatten(0, 1).float(), labels), optimiser, clips=True)


def resnet50_train() -> Step:
    from torchvision.models import resnet50

    model = resnet50().to("cuda", memory_format=torch.channels_last).train()
    images = torch.randn(64, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
    labels = torch.randint(1000, (64,), device="cuda")
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True, fused=True)
    return training(lambda: F.cross_entropy(model(images).float(), labels), optimiser)


def vit_infer() -> Step:
    from torchvision.models import vit_b_16

    model = vit_b_16().to("cuda", torch.bfloat16, memory_format=torch.channels_last).eval().requires_grad_(False)
    images = torch.randint(256, (128, 224, 224, 3), dtype=torch.uint8, device="cuda").permute(0, 3, 1, 2)
    compiled = torch.compile(lambda: model((images / 127.5 - 1).bfloat16()).float())
    step: Step = torch.no_grad()(compiled)
    return step


PROGRAMS = {make.__name__: make for make in (gpt2_train, resnet50_train, vit_infer)}


def series_us(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=PROGRAMS)
    torch.backends.cudnn.benchmark = True
    step = PROGRAMS[parser.parse_args().name]()
    compile_s = series_us(step, 1) / 1e6
    series_us(step, 3)
    print(json.dumps({"wall_us": min(series_us(step, STEPS), series_us(step, STEPS)), "compile_s": compile_s}))


if __name__ == "__main__":
    main()
