"""Runs the comparisons on whatever device is present, and prints one Markdown table."""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import card, work
from benchmarks.contenders import ALLOCATOR, Contender, Result, alternate, speed_ratio
from benchmarks.records import KEEP_HELP, keep, markdown_row

HEADER = "work | fljax | compared with | its figure | ratio | compiling | peak memory | of matmul rate"


class Row(NamedTuple):
    work: str
    ours: str = ""
    rival: str = ""
    theirs: str = ""
    ratio: str = ""
    compiling: str = ""
    memory: str = ""
    share: str = ""


def _pace(result: Result) -> str:
    return result.get("missing") or f"{result['examples'] / result['seconds']:,.0f} /s"


def _memory(result: Result) -> str:
    return f"{result['peak'] / 1e9:.2f} GB"


class Bench:
    def __init__(self, arguments: argparse.Namespace, cache: str) -> None:
        self.models = arguments.models
        self.ours = Contender(sys.executable, "ours", {"FLJAX_CACHE_DIR": cache})
        self.torch = Contender(arguments.torch, "torch_loop", ALLOCATOR)
        self.others = Contender(arguments.peers, "peers", ALLOCATOR)
        self.machine = self.ours("matrix_product", side=1024)
        self.on_cpu = "cpu" in self.machine["device"]
        if not self.on_cpu:
            self.machine = self.ours("matrix_product", side=8192)
            self.ours.variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # its rival needs memory at the same time

    def _size(self, model: str) -> dict[str, Any]:
        if not self.on_cpu:
            return {"model": model, "clients": work.CLIENTS, "steps": 32 if model in work.SMALL else 8, "repeats": 3}
        if model in work.DEEP:
            return {"model": model, "clients": 2, "steps": 1 if model == "resnet18" else 3, "repeats": 5}
        sizes = {"mlp": (32, 31), "table_mlp": (32, 31), "cnn2": (4, 15), "transformer": (4, 15)}
        steps, repeats = sizes.get(model, (4, 7))
        return {"model": model, "clients": work.CLIENTS, "steps": steps, "repeats": repeats}

    def _training(self, size: dict[str, Any]) -> Iterator[Result | None]:
        cells = 1 if self.on_cpu or "scanned" in size else 20 if size["model"] in work.SMALL else 4
        return self.ours.turns("training", cells=cells, **size)

    def _speeds(self, model: str, name: str = "PyTorch", **settings: Any) -> Row:
        size = self._size(model) | settings
        if size.get("momenta"):  # these rounds are short, and in the first few the heap still grows
            size["repeats"] = max(size["repeats"], 512 // size["batch"])
        plain = {key: value for key, value in size.items() if key not in ("private", "scanned", "from_pytorch")}
        rivals = {
            "Opacus": self.others.turns("opacus_training", **plain),
            "Opacus, ghost clipping": self.others.turns("opacus_training", mode="ghost", **plain),
            "the runner": self.ours.turns("training", **plain),
            "written for fljax": self._training(plain),
            "PyTorch": self.torch.turns("training", **size),
            "pfl": self.others.turns("pfl_training", **size),
            "cnn2": self._training(size | {"model": "cnn2"}),
        }
        ours, theirs = alternate([self._training(size), rivals[name]])
        ratio = "" if "missing" in theirs else speed_ratio(ours, theirs)
        rate = ours["examples"] / ours["seconds"] * theirs.get("flops", 0) / self.machine["rate"]
        title = ", ".join(
            [
                f"training {model}",
                *(key if value is True else f"{key} {value}" for key, value in settings.items() if key != "repeats"),
            ]
        )
        costs = f"{ours['first']:.0f} s", _memory(ours), f"{rate:.0%}" if rate else ""
        return Row(title, _pace(ours), name, _pace(theirs), ratio, *costs)

    def small(self) -> Iterator[Row]:
        yield from map(self._speeds, ("mlp", "cnn2"))
        yield self._speeds("mlp", steps=4)
        yield self._speeds("stock_cnn2", "cnn2")

    def stock(self) -> Iterator[Row]:
        for batch in (16, 32, 64, 128):
            yield self._speeds("bucketing_cnn", batch=batch, clients=25, steps=1, momenta=True)
            yield self._speeds("bucketing_cnn", batch=batch, clients=4, steps=256 // batch)
        yield from (self._speeds(model, batch=32) for model in ("stock_lenet", "stock_strided"))
        yield self._speeds("mlp", batch=32, clients=25, steps=1, momenta=True)

    def kinds(self) -> Iterator[Row]:
        yield from map(self._speeds, ("table_mlp", "transformer"))

    def private(self) -> Iterator[Row]:
        for model, name in itertools.product(("mlp", "cnn2"), ("Opacus", "Opacus, ghost clipping")):
            yield self._speeds(model, name, private=True, clients=4, steps=8 if model == "mlp" else 4, repeats=7)

    def federation(self) -> Iterator[Row]:
        yield from (self._speeds(model, "the runner", scanned=True) for model in ("mlp", "cnn2"))

    def pytorch(self) -> Iterator[Row]:
        """Only where this Python has PyTorch and torchvision."""
        for model in ("normed_cnn", "resnet18") if importlib.util.find_spec("torchvision") else ():
            yield self._speeds(
                model, "written for fljax", from_pytorch=True, clients=2, repeats=15 if model != "resnet18" else 7
            )

    def gossip(self) -> Iterator[Row]:
        size = {"model": "mlp", "steps": 1, "repeats": 9, "topology": "ring"}
        small, large = alternate([self.ours.turns("training", clients=nodes, **size) for nodes in (20, 200)])
        ratio = f"{large['seconds'] / small['seconds']:.1f}× its time"
        memory = f"{_memory(large)} against {_memory(small)}"
        times = (f"{own['seconds'] * 1e3:.0f} ms" for own in (large, small))
        yield Row("a round of 200 mlp nodes on a ring", next(times), "20 nodes", next(times), ratio, "", memory)

    def deep(self) -> Iterator[Row]:
        models = self.models or work.DEEP
        yield from map(self._speeds, models)
        if not self.on_cpu:
            yield self._speeds("resnet18", precision="bfloat16")
        [again] = alternate([self._training(self._size(models[-1]) | {"repeats": 2})])
        yield Row(f"{models[-1]} again, warm cache", _pace(again), compiling=f"{again['first']:.1f} s")

    def host(self) -> Iterator[Row]:
        for seeds, clients in ((1, 10), (3, 10), (1, 100)):
            ours = self.ours("launches", seeds=seeds, clients=clients, lanes=200)
            figure = f"{ours['launches']:.0f} launches, {ours['seconds'] * 1e3:.0f} ms"
            yield Row(f"the host's part of a round: {20 * seeds} mlp cells of {clients} clients on 200 lanes", figure)

    def aggregation(self) -> Iterator[Row]:
        ours = self.ours("aggregation", repeats=15)
        [byzfl] = alternate([self.others.turns("byzfl_aggregation", repeats=3)])
        mean = min(ours["mean"], ours["mean of rows"])
        yield Row("a plain mean, 10 × 4M", f"{mean * 1e3:.1f} ms", "x.mean(axis=0)", f"{ours['mean'] * 1e3:.1f} ms")
        for rule in ("trimmed_mean", "median", "krum"):
            row = Row(f"{rule}, 10 × 4M", f"{ours[rule] * 1e3:.1f} ms")
            yield Row(*row[:2], "a plain mean", f"{mean * 1e3:.1f} ms", f"{ours[rule] / mean:.1f}× its time")
            if "missing" in byzfl:
                yield Row(*row[:2], "ByzFL", byzfl["missing"])
            else:
                yield Row(*row[:2], "ByzFL", f"{byzfl[rule] * 1e3:,.0f} ms", f"{byzfl[rule] / ours[rule]:.0f}× as fast")

    def peers(self) -> Iterator[Row]:
        yield from (self._speeds(model, "pfl") for model in ("mlp", "cnn2"))
        with tempfile.TemporaryDirectory() as empty:
            fresh = Contender(sys.executable, "ours", {"FLJAX_CACHE_DIR": empty})
            cold, warm = (fresh("study", settings=work.STUDY) for _ in range(2))
        [byzfl] = alternate([self.others.turns("byzfl_study", rounds=work.STUDY["rounds"])])
        for cache, ours in (("cold", cold), ("warm", warm)):
            row = Row(f"20 mlp cells, whole process, {cache} cache", f"{ours['process']:.0f} s", "ByzFL")
            if "missing" in byzfl:
                yield row._replace(theirs=byzfl["missing"])
            else:
                ratio = f"{byzfl['process'] / ours['process']:.2f}× as fast"
                yield row._replace(theirs=f"{byzfl['process']:.0f} s", ratio=ratio, memory=_memory(ours))

    def scaling(self) -> Iterator[Row]:
        def study(examples: int = 6000, cells: int = 1, rounds: int = 20, **settings: Any) -> dict[str, Any]:
            settings |= {"rounds": rounds, "aggregator": "trimmed_mean", "matrix": {"seed": list(range(cells))}}
            return self.ours("study", settings=settings, examples=examples)

        def compared(title: str, large: dict[str, Any], name: str, small: dict[str, Any]) -> Row:
            memory = f"{_memory(large)} against {_memory(small)}"
            ratio = f"{large['seconds'] / small['seconds']:.1f}× its time"
            return Row(title, f"{large['seconds']:.1f} s", name, f"{small['seconds']:.1f} s", ratio, memory=memory)

        study()  # fills the cache
        base = study()
        for name, value in (("rounds", 200), ("cells", 10), ("examples", 60_000)):
            yield compared(f"10× the {name}", study(**{name: value}), "the base study", base)
        crowds = [
            study(60_000, rounds=3, clients={"total": n, "per_round": 100}, partition="iid")
            for n in (1000, 1000, 10_000)
        ]
        yield compared("100 of 10,000 clients", crowds[2], "100 of 1,000", crowds[1])

    def commands(self) -> Iterator[Row]:
        for words in ("run quickstart", "plan paper"):
            with tempfile.TemporaryDirectory() as empty:
                command, start = [sys.executable, "-m", "fljax", *words.split()], time.perf_counter()
                subprocess.run(
                    command, cwd=empty, env=os.environ | {"FLJAX_CACHE_DIR": empty}, capture_output=True, check=True
                )
                yield Row(f"`fljax {words}`, with an empty cache", f"{time.perf_counter() - start:.0f} s")


def check_card(arguments: argparse.Namespace) -> None:
    """Without a card, this rehearses on the CPU with one model and less data."""
    machine = Contender(sys.executable, "ours")("machine")
    on_cpu = "cpu" in machine["device"]
    print(f"{machine['device']}, JAX {machine['jax']}{': a rehearsal, since there is no card' * on_cpu}\n", flush=True)
    models = arguments.models or (work.PAPER[:1] if on_cpu else work.PAPER)
    rows, good = card.run(list(models), 12_000 if on_cpu else 50_000, arguments.torch, arguments.minutes)
    if arguments.keep and not on_cpu:
        keep("speed_card", rows, "python -m benchmarks --quick", machine["device"])
    if not good:
        sys.exit(1)


def main() -> None:
    parts = (
        "small",
        "deep",
        "stock",
        "aggregation",
        "kinds",
        "private",
        "federation",
        "pytorch",
        "gossip",
        "host",
        "peers",
        "scaling",
        "commands",
    )
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, help="run these parts only")
    parser.add_argument("--models", nargs="+", choices=(*work.PAPER[:2], *work.DEEP), help="for --quick, or `deep`")
    parser.add_argument("--quick", action="store_true", help="check this card, and project the paper's matrix on it")
    parser.add_argument("--minutes", type=float, default=5, help="the time that --quick aims to stay within")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has torch and torchvision")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has byzfl, pfl and opacus")
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    arguments = parser.parse_args()
    if arguments.keep and arguments.models:
        parser.error("--keep takes whole parts, so it does not go with --models")
    if arguments.quick:
        return check_card(arguments)
    with tempfile.TemporaryDirectory() as cache:
        bench = Bench(arguments, cache)
        machine = bench.machine
        rate = f"{machine['rate'] / 1e9:,.0f} GFLOP/s"
        print(f"{machine['device']}, JAX {machine['jax']}, {rate} in matrix products\n")
        print(f"| {HEADER} |\n{'|---' * len(Row._fields)}|", flush=True)
        for part in arguments.only or parts:
            rows = []
            for row in getattr(bench, part)():
                print(markdown_row(row), flush=True)
                rows.append(dict(zip(HEADER.replace("matmul rate", rate).split(" | "), row, strict=True)))
            if arguments.keep:
                device = None if bench.on_cpu else machine["device"]
                keep(f"speed_{part}", rows, f"python -m benchmarks --only {part}", device)


if __name__ == "__main__":
    main()
