"""torch.export and AOTInductor at start-up, as inference servers use them."""

import os
import time

import torch
import torchvision

imported = time.time()
torch.manual_seed(0)
model, images = torchvision.models.resnet18().cuda().eval(), torch.randn(4, 3, 224, 224).cuda()
with torch.no_grad():
    if not os.environ.get("EAGER"):
        package = torch._inductor.aoti_compile_and_package(torch.export.export(model, (images,)))
        model = torch._inductor.aoti_load_package(package)
    print("RESULT", imported, round(model(images).abs().mean().item(), 2))
