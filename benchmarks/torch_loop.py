"""A tuned PyTorch loop: tensors on the device, channels-last, a fused optimiser, and no data loader."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import work

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")  # TF32 on a GPU, which is also JAX's default
torch.set_flush_denormal(True)


class Block(nn.Module):
    """A pre-norm layer with PyTorch's fused attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.project, self.out = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.heads = heads

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        parts = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, -1)]
        x = x + self.out(nn.functional.scaled_dot_product_attention(*parts, bias).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """fljax's `transformer` at its default sizes, for the next token."""

    def __init__(self, width: int = 64, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(work.VOCABULARY, width), nn.LayerNorm(width, elementwise_affine=False))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, work.VOCABULARY))
        distance = torch.arange(work.LENGTH)[:, None] - torch.arange(work.LENGTH)
        slopes, preferred = torch.logspace(2, -4, heads, base=2), torch.arange(1, heads + 1)
        bias = -slopes[:, None, None] * (distance - preferred[:, None, None]).abs()
        self.bias = bias.masked_fill(distance < 0, -math.inf)[None].to(DEVICE)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.bias)
        return self.logits(x).flatten(0, 1)


def network(name: str) -> nn.Module:
    def dense(*widths: int) -> list[nn.Module]:
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(True))]
        return [nn.Flatten(), *layers[:-1]]

    def conv(*sizes: int, **settings: Any) -> list[nn.Module]:
        return [nn.Conv2d(*sizes, **settings), nn.ReLU(True)]

    def stage(inputs: int, outputs: int, padding: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=padding), nn.MaxPool2d(2), nn.ReLU(True)]

    if name == "mlp":
        return nn.Sequential(*dense(784, 256, 128, work.CLASSES))
    if name == "table_mlp":
        return nn.Sequential(*dense(work.FEATURES, 256, 128, 2))
    if name == "transformer":
        return Transformer()
    if name == "cnn2":
        return nn.Sequential(*stage(1, 32), *stage(32, 64), nn.AdaptiveAvgPool2d(4), *dense(1024, 128, work.CLASSES))
    if name == "cnn4":
        first, second = ([*conv(a, b, 3, padding=1), *stage(b, b)] for a, b in ((1, 32), (32, 64)))
        return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(4), *dense(1024, 128, work.CLASSES))
    if name == "bucketing_cnn":
        features = *conv(1, 32, 3), *stage(32, 64, padding=0), nn.Dropout(0.25)
        return nn.Sequential(*features, *dense(9216, 128), nn.ReLU(True), nn.Dropout(0.5), nn.Linear(128, work.CLASSES))
    if name == "stock_lenet":
        features = *conv(1, 20, 5), nn.AvgPool2d(2), *conv(20, 50, 5), nn.AvgPool2d(2)
        return nn.Sequential(*features, *dense(800, 500, work.CLASSES))
    if name == "stock_strided":
        features = *conv(1, 32, 4, stride=2, padding=1), *conv(32, 64, 4, stride=2, padding=1), *conv(64, 64, 1)
        return nn.Sequential(*features, nn.MaxPool2d(3, 2), *dense(576, work.CLASSES))
    import torchvision

    module = torchvision.models.get_model(
        name.replace("net_v2", "net_v2_x1_0") if "shuffle" in name else name, num_classes=work.CLASSES
    )
    if name == "resnet18":
        module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return module


def examples(model: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    make = {"table_mlp": work.rows, "transformer": work.texts}.get(model)
    x, y = (torch.tensor(array, device=DEVICE) for array in (make(count) if make else work.images_for(model, count)))
    return x if make else (x.float() / 255 - 0.5).div_(0.29).permute(0, 3, 1, 2), y  # a channels-last view


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def graphed(step: Callable[[torch.Tensor], None], batch: int) -> Callable[[torch.Tensor], None]:
    """The step as one CUDA graph, which a single launch replays."""
    if DEVICE != "cuda":
        raise RuntimeError("no GPU")
    positions, graph, side = torch.arange(batch, device=DEVICE), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # cuDNN chooses its kernels, and the optimiser makes its state
        for _ in range(3):
            step(positions)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(positions)

    def replay(chosen: torch.Tensor) -> None:
        positions.copy_(chosen)
        graph.replay()

    return replay


def training(
    model: str,
    clients: int,
    steps: int,
    repeats: int,
    precision: str = "float32",
    batch: int = work.BATCH,
    momenta: bool = False,
    graph: bool = False,
) -> dict[str, Any]:
    """Rounds of FedAvg in which every client takes `steps` full batches.

    With `momenta`, each client keeps a momentum from round to round, and takes one gradient of the shared model.
    """
    x, y = examples(model, clients * steps * batch)
    layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
    module = network(model).to(DEVICE, memory_format=torch.channels_last)
    with FlopCounterMode(display=False) as counter:
        module(x[:2])
    with FlopCounterMode(display=False) as first:
        layer = next(part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Linear | nn.Embedding))
        layer(x[:2].flatten(1) if isinstance(layer, nn.Linear) else x[:2])
    live = [tensor.detach() for tensor in module.state_dict().values() if tensor.is_floating_point()]
    shared = [tensor.clone() for tensor in live]
    optimiser = torch.optim.SGD(module.parameters(), **work.SGD, fused=True)

    weights = list(module.parameters())
    kept = [[torch.zeros_like(weight) for weight in weights] for _ in range(clients * momenta)]

    def loss(positions: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=not graph):
            logits = module(x.index_select(0, positions).contiguous(memory_format=layout))
            return nn.functional.cross_entropy(logits, y[positions].flatten())

    def eager(positions: torch.Tensor) -> None:
        optimiser.zero_grad()
        loss(positions).backward()
        optimiser.step()

    def batches(client: int) -> tuple[torch.Tensor, ...]:
        return (torch.randperm(steps * batch, device=DEVICE) + client * steps * batch).split(batch)

    step = graphed(eager, batch) if graph else eager

    def round() -> None:
        total = [torch.zeros_like(tensor) for tensor in shared]
        for client in range(clients):
            torch._foreach_copy_(live, shared)
            if graph:  # it holds the addresses of the optimiser's state
                torch._foreach_zero_([state["momentum_buffer"] for state in optimiser.state.values()])
            else:
                optimiser.state.clear()
            for positions in batches(client):
                step(positions)
            torch._foreach_add_(total, live, alpha=1 / clients)
        torch._foreach_copy_(shared, total)
        wait()

    def round_of_momenta() -> None:
        for client, momentum in enumerate(kept):
            gradients = torch.autograd.grad(loss(batches(client)[0]), weights)
            torch._foreach_add_(gradients, live, alpha=work.SGD["weight_decay"])
            torch._foreach_lerp_(momentum, gradients, 1 - work.BETA)
        for momentum in kept:
            torch._foreach_add_(live, momentum, alpha=-work.SGD["lr"] / clients)
        wait()

    timing = work.timed(round_of_momenta if momenta else round, repeats)
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
    flops = (3 * counter.get_total_flops() - first.get_total_flops()) / 2  # the inputs themselves get no gradient
    return {**timing, "examples": len(x), "peak": peak, "flops": flops, "torch": torch.__version__, "device": DEVICE}


def rates(names: list[str], graph: bool, seconds: float) -> dict[str, float | str]:
    """The examples a second of each "model precision" that there is time for, or why it did not run."""
    deadline, found = time.monotonic() + seconds, {}
    size = {
        "clients": 2,
        "steps": 29 if DEVICE == "cuda" else 2,
        "repeats": 2,
    }  # the paper's clients take about 29 steps
    for name in itertools.takewhile(lambda _: time.monotonic() < deadline, names):
        model, precision = name.split()
        try:
            result = training(model, **size, precision=precision, graph=graph)
            found[name] = result["examples"] / result["seconds"]
        except (ImportError, RuntimeError) as error:
            found[name] = f"not run: {str(error).splitlines()[0]}"
    return found


if __name__ == "__main__":
    work.serve(training, rates)
