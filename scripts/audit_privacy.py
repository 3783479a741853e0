"""Bound ε from below by experiment: can the final model tell whether one client, the canary, took part?"""

import argparse
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import beta

import fljax
from benchmarks.records import KEEP_HELP, Row, keep, markdown_row
from fljax.engine.stacking import stacked

ROUNDS, DELTA, CONFIDENCE = 4, 1e-5, 0.95


@fljax.attack(flat=True)
def canary(updates: jax.Array, *, size: float = 1000.0) -> jax.Array:
    """Push the first weight as hard as the server allows. At size 0, this is a client without data."""
    return jnp.zeros_like(updates).at[:, 0].set(size)


def federation() -> fljax.Federation:
    """The other clients barely move the model, which is the worst case for the canary."""
    rows = np.random.default_rng(0).normal(size=(80, 2)).astype(np.float32)
    return fljax.federation(
        dataset=fljax.Dataset(rows[:64], np.arange(64) % 2, rows[64:], np.arange(16) % 2),
        model={"name": "mlp", "hidden": []},
        partition="iid",
        rounds=ROUNDS,
        attack=canary,
        attackers={"count": 1},
        clients={"total": 4, "per_round": 2, "lr": 1e-6, "steps": 1, "batch_size": 4},
        privacy={"level": "client", "noise": 2, "delta": DELTA},
        execution={"lanes": 1},
    )


@jax.jit
def movements(made: fljax.Federation, plans: fljax.tree.PyTree, size: float, noise: float) -> jax.Array:
    """How far the first weight has moved, for each seed's plans."""
    made = made.with_options({"attack.size": size, "privacy.noise": noise})
    return jax.vmap(lambda plan: jax.lax.scan(made.round, made.init(), plan)[0].model[0] - made.first_model[0])(plans)


def bounds(present: np.ndarray, absent: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, ln((TPR − δ) / FPR), with both rates at the cautious end of their Clopper–Pearson bounds."""
    hits, alarms = ((values[:, None] > thresholds).sum(axis=0) for values in (present, absent))
    doubt = (1 - CONFIDENCE) / 2
    tpr = np.nan_to_num(beta.ppf(doubt, hits, len(present) - hits + 1))
    fpr = np.nan_to_num(beta.ppf(1 - doubt, alarms + 1, len(absent) - alarms), nan=1)
    return np.log(np.maximum((tpr - DELTA) / fpr, 1))


def audit(seeds: int) -> tuple[float, dict[float, float]]:
    """The reported ε, and the lower bound at the stated noise and at a tenth of it."""
    made = federation()
    plans = [replace(made, seed_words=np.array([0, seed], np.uint32)).plans(1, ROUNDS) for seed in range(2 * seeds)]
    found = {}
    for noise in (2.0, 0.2):
        present, absent = (np.asarray(movements(made, stacked(plans[n::2]), 1000.0 * n, noise)) for n in (1, 0))
        # A fifth of the runs chooses the threshold, and the rest measure it.
        tried = seeds // 5
        best = absent[:tried][bounds(present[:tried], absent[:tried], absent[:tried]).argmax()]
        found[noise] = float(bounds(present[tried:], absent[tried:], np.array([best]))[0])
    return made.epsilon(ROUNDS), found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    asked, (reported, found) = parser.parse_args(), audit(2000)
    rows: list[Row] = [
        {
            "noise that is added": f"{noise:g}",
            "ε reported for noise 2": f"{reported:.2f}",
            "lower bound": f"{bound:.2f}",
        }
        for noise, bound in found.items()
    ]
    print(*(markdown_row(row.values()) for row in rows), sep="\n")
    if asked.keep:
        keep("audit", rows, "python scripts/audit_privacy.py")
