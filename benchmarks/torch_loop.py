"""A tuned PyTorch loop: tensors on the device, channels-last, a fused optimiser, and no data loader."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import work

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")  # TF32 on a GPU, which is also JAX's default
torch.set_flush_denormal(True)


def network(name: str) -> nn.Module:
    def dense(*widths: int) -> list[nn.Module]:
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(True))]
        return [nn.Flatten(), *layers[:-1]]

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(True)]

    if name == "mlp":
        return nn.Sequential(*dense(784, 256, 128, work.CLASSES))
    if name == "cnn2":
        return nn.Sequential(*stage(1, 32), *stage(32, 64), nn.AdaptiveAvgPool2d(4), *dense(1024, 128, work.CLASSES))
    import torchvision

    module = torchvision.models.get_model(
        name.replace("net_v2", "net_v2_x1_0") if "shuffle" in name else name, num_classes=work.CLASSES
    )
    if name == "resnet18":
        module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return module


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def training(model: str, clients: int, steps: int, repeats: int, precision: str = "float32") -> dict[str, Any]:
    """Rounds of FedAvg in which every client takes `steps` full batches."""
    images, labels = map(torch.from_numpy, work.images_for(model, clients * steps * work.BATCH))
    x = (images.to(DEVICE).float() / 255 - 0.5).div_(0.29).permute(0, 3, 1, 2)  # a channels-last view
    y = labels.to(DEVICE)
    module = network(model).to(DEVICE, memory_format=torch.channels_last)
    with FlopCounterMode(display=False) as counter:
        module(x[:2])
    with FlopCounterMode(display=False) as first:
        layer = next(part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Linear))
        layer(x[:2].flatten(1) if isinstance(layer, nn.Linear) else x[:2])
    live = [tensor.detach() for tensor in module.state_dict().values() if tensor.is_floating_point()]
    shared = [tensor.clone() for tensor in live]
    optimiser = torch.optim.SGD(module.parameters(), **work.SGD, fused=True)

    def round() -> None:
        total = [torch.zeros_like(tensor) for tensor in shared]
        for client in range(clients):
            torch._foreach_copy_(live, shared)
            optimiser.state.clear()
            order = torch.randperm(steps * work.BATCH, device=DEVICE) + client * steps * work.BATCH
            for batch in order.split(work.BATCH):
                optimiser.zero_grad()
                with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
                    loss = nn.functional.cross_entropy(
                        module(x.index_select(0, batch).contiguous(memory_format=torch.channels_last)), y[batch]
                    )
                loss.backward()
                optimiser.step()
            torch._foreach_add_(total, live, alpha=1 / clients)
        torch._foreach_copy_(shared, total)
        wait()

    timing = work.timed(round, repeats)
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
    flops = (3 * counter.get_total_flops() - first.get_total_flops()) / 2  # the images themselves get no gradient
    return {**timing, "examples": len(x), "peak": peak, "flops": flops, "torch": torch.__version__, "device": DEVICE}


if __name__ == "__main__":
    work.serve(training)
