"""ByzFL, pfl and Opacus, through their own public classes, on fljax's work. They run in an environment of their own."""

import contextlib
import functools
import io
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import work
from benchmarks.torch_loop import DEVICE, examples, network, wait


def byzfl_aggregation(repeats: int) -> dict[str, Any]:
    import byzfl

    x = torch.from_numpy(np.random.default_rng(0).standard_normal(work.ROWS, np.float32)).to(DEVICE)
    rules = {"trimmed_mean": byzfl.TrMean(f=2), "median": byzfl.Median(), "krum": byzfl.Krum(f=2)}
    return {name: work.timed(lambda rule=rule: (rule(x), wait()), repeats)["seconds"] for name, rule in rules.items()}


class Batches(torch.utils.data.DataLoader):
    """ByzFL asks for a DataLoader. This one slices tensors that are already on the device, which is faster."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor, size: int) -> None:
        self.x, self.y, self.size = x, y, size

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((self.x[batch], self.y[batch]) for batch in torch.randperm(len(self.x)).split(self.size))


def byzfl_study(rounds: int) -> dict[str, Any]:
    """`work.STUDY` with ByzFL's clients, server, rules and attacks. Only honest clients train there."""
    import byzfl
    from byzfl.fed_framework import models

    models.fljax_mlp = functools.partial(network, "mlp")
    with np.load(work.BUNDLED) as data:
        x, test_x = (
            (torch.from_numpy(data[k]).to(DEVICE).float() / 255 - 0.286) / 0.353 for k in ("x_train", "x_test")
        )
        y, test_y = (torch.from_numpy(data[k]).to(DEVICE).long() for k in ("y_train", "y_test"))
    common = {"model_name": "fljax_mlp", "device": DEVICE, "optimizer_name": "SGD", "learning_rate": 0.05}
    common |= {
        "weight_decay": 5e-4,
        "milestones": [],
        "learning_rate_decay": 1.0,
        "optimizer_params": {"momentum": 0.9},
    }
    local = {"loss_name": "CrossEntropyLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.0}
    rules = ["Average", "TrMean", "Median", "Krum", "GeometricMedian"]
    attacks = [None, "InnerProductManipulation", "ALittleIsEnough", "Mimic"]
    accuracies = []
    for rule, attack in itertools.product(rules, attacks):
        defence = {"aggregator_info": {"name": rule, "parameters": {"f": 2}}, "pre_agg_list": []}
        server = byzfl.Server({**common, **defence, "test_loader": Batches(test_x, test_y, 1000)})
        shares = torch.randperm(len(x))[: work.CLIENTS * work.STUDY_STEPS * work.BATCH].chunk(work.CLIENTS)
        clients = [
            byzfl.Client(
                {
                    **common,
                    **local,
                    "training_dataloader": Batches(x[own], y[own], work.BATCH),
                    "store_per_client_metrics": False,
                }
            )
            for own in shares[2 if attack else 0 :]
        ]
        attacker = byzfl.ByzantineClient({"name": attack or "NoAttack", "f": 2 if attack else 0, "parameters": {}})
        for _ in range(rounds):
            start, updates = server.get_flat_parameters(), []
            for client in clients:
                client.set_model_state(server.get_dict_parameters())
                client.optimizer.state.clear()
                client.compute_model_update(work.STUDY_STEPS)
                updates.append(client.get_flat_parameters() - start)
            server.set_parameters(start + server.aggregate(updates + attacker.apply_attack(updates)))
        accuracies.append(server.compute_test_accuracy())
    return {"accuracy": accuracies[0]}


def pfl_training(model: str, clients: int, steps: int, repeats: int) -> dict[str, Any]:
    """Rounds of pfl's FederatedAveraging, each timed up to its callback."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    images, labels = map(torch.from_numpy, work.images_for(model, clients * steps * work.BATCH))
    x, y = (images.to(DEVICE).float() / 255 - 0.5).div_(0.29).permute(0, 3, 1, 2), labels.to(DEVICE)
    users = {user: list(own) for user, own in enumerate(zip(x.chunk(clients), y.chunk(clients), strict=True))}
    data = FederatedDataset.from_slices(users, get_user_sampler("minimize_reuse", list(users)))
    module = network(model).to(DEVICE, memory_format=torch.channels_last)
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {}
    local = functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4, fused=True)
    marks = []

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            wait()
            marks.append(time.perf_counter())
            work.await_turn()
            marks.append(time.perf_counter())
            return False, Metrics()

    work.await_turn()
    marks.append(time.perf_counter())
    with contextlib.redirect_stdout(io.StringIO()):
        FederatedAveraging().run(
            NNAlgorithmParams(repeats + 1, evaluation_frequency=10**6, train_cohort_size=clients, val_cohort_size=None),
            SimulatedBackend(data, None),
            PyTorchModel(module, local, torch.optim.SGD(module.parameters(), lr=1.0)),
            NNTrainHyperParams(local_batch_size=work.BATCH, local_num_epochs=1, local_learning_rate=work.SGD["lr"]),
            NNEvalHyperParams(local_batch_size=work.BATCH),
            [Clock()],
        )
    return {**work.summary(np.diff(marks)[::2].tolist()), "examples": len(x)}


def opacus_training(model: str, clients: int, steps: int, repeats: int, mode: str = "hooks") -> dict[str, Any]:
    """Rounds in which every client takes `steps` steps of DP-SGD on Poisson batches. `mode` is Opacus's way to clip."""
    from opacus import PrivacyEngine

    x, y = examples(model, clients * steps * work.BATCH)
    module = network(model).to(DEVICE)
    for layer in module.modules():
        layer.inplace = False  # its hooks need every layer's input
    loss, own = torch.nn.CrossEntropyLoss(), torch.utils.data.TensorDataset(y[: steps * work.BATCH])
    module, optimiser, *rest = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), **work.SGD),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(own, work.BATCH),
        noise_multiplier=work.PRIVACY["noise"],
        max_grad_norm=work.PRIVACY["clip"],
        grad_sample_mode=mode,
    )
    loss, live = rest[0] if mode == "ghost" else loss, [weight.detach() for weight in module.parameters()]
    shared = [tensor.clone() for tensor in live]

    def round() -> None:
        total = [torch.zeros_like(tensor) for tensor in shared]
        for client in range(clients):
            torch._foreach_copy_(live, shared)
            optimiser.state.clear()
            for _ in range(steps):
                taken = (torch.rand(steps * work.BATCH) < 1 / steps).nonzero()[:, 0] + client * steps * work.BATCH
                optimiser.zero_grad()
                loss(module(x[taken].contiguous()), y[taken]).backward()
                optimiser.step()
            torch._foreach_add_(total, live, alpha=1 / clients)
        torch._foreach_copy_(shared, total)
        wait()

    return {**work.timed(round, repeats), "examples": len(x)}


if __name__ == "__main__":
    work.serve(byzfl_aggregation, byzfl_study, pfl_training, opacus_training)
