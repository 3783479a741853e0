"""The properties of aggregators and pre-aggregators."""

import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial.distance import pdist

from fljax.aggregators import Aggregate, Evidence, Mixed
from fljax.aggregators.base import Aggregator, PreAggregator
from fljax.check import samples
from fljax.check.samples import finite, nest, require, require_close, unnest
from fljax.errors import InputError
from fljax.inputs import Input
from fljax.tree import PyTree, Supplied

MOST_CLIENTS = 100
SCALES = (1e-3, 1e3)
BLATANT = -50.0
"""What a blatant attacker multiplies its update by."""
LIKE_AN_UPDATE = ("updates", "root_update", "global_params")


class RuleTrial:
    """One rule on made-up rounds. `runs` comes first, and keeps the round and the result that the rest refer to."""

    def __init__(self, rule: Aggregator | PreAggregator, options: Mapping[str, PyTree]) -> None:
        self.rule = rule
        self.options = options

    def properties(self) -> dict[str, Callable[[], None]]:
        return {
            "jit": self.jit,
            "vmap": self.vmap,
            "shapes and dtypes": self.shapes_and_dtypes,
            "weights": lambda: _require_weights(self.result, "On an ordinary round"),
            "pytree": self.pytree,
            "client order": self.client_order,
            "invalid rows": self.invalid_rows,
            "smallest n": self.smallest_n,
            "scale": self.scale,
            "attackers' rows": self.attackers_rows,
            "zero updates": self.zero_updates,
            "blatant attack": self.blatant_attack,
        }

    def _first_legal(self, sizes: Iterable[int], f: int) -> int | None:
        options = self.rule.split(self.options)[1]
        for n in sizes:
            try:
                self.rule.check(n, f, options)
            except InputError:
                continue
            return n
        return None

    def _values_of_f(self, *usual: int) -> tuple[int, ...]:
        return (self.options["f"],) if "f" in self.options else usual

    def _call(self, inputs: Supplied, f: int | None = None) -> PyTree:
        n = len(jax.tree.leaves(inputs["updates"])[0])
        given = {**inputs, "f": self.f if f is None else f, "num_clients": 2 * n, **self.options}
        if Input.INSPECTOR in self.rule.needs:
            given["inspector"] = samples.inspector()
        return self.rule.run(given.pop("updates"), given)[0]  # unlike a direct call, this tries what the rule records

    def _round(self, n: int, f: int, seed: int = 0) -> Supplied:
        """A round whose f attackers send reversed updates. A stateful rule has seen an honest round before it."""

        def inputs(rows: np.ndarray, seed: int) -> Supplied:
            available = {**samples.per_client(n, seed), **samples.per_round(seed)}
            return {"updates": nest(rows), **{name: available[name] for name in self.rule.needs & available.keys()}}

        rows = samples.honest_rows(n, seed)
        rows[samples.marked(n, f)] *= -np.linspace(1.5, 2.5, f)[:, None]
        if Input.STATE not in self.rule.needs:
            return inputs(rows, seed)
        earlier = self._call(inputs(samples.honest_rows(n, seed + 10), seed + 10), f)
        return {**inputs(rows, seed), "state": earlier.state}

    def runs(self) -> None:
        for f in self._values_of_f(*range(samples.ATTACKERS, -1, -1)):
            if n := self._first_legal(sorted(range(f + 1, MOST_CLIENTS), key=lambda n: abs(n - samples.CLIENTS)), f):
                self.n, self.f = n, f
                self.inputs = self._round(n, f)
                self.result = self._call(self.inputs)
                require(finite(self.result[:2]), "The result of an ordinary round is not finite.")
                return
        raise samples.Violation(f"Its `requires` accepts no n below {MOST_CLIENTS}.")

    def jit(self) -> None:
        require_close(jax.jit(self._call)(self.inputs), self.result, "jit")

    def vmap(self) -> None:
        other = self._round(self.n, self.f, seed=1)
        stack = functools.partial(jax.tree.map, lambda *leaves: jnp.stack(leaves))
        batched = jax.jit(jax.vmap(self._call))(stack(self.inputs, other))
        require_close(batched, stack(self.result, self._call(other)), "vmap")

    def shapes_and_dtypes(self) -> None:
        def layout(tree: PyTree, skip: int = 0) -> PyTree:
            return jax.tree.map(lambda leaf: f"{jnp.asarray(leaf).dtype}{list(jnp.shape(leaf)[skip:])}", tree)

        updates = self.inputs["updates"]
        updates = {**updates, "head": jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), updates["head"])}
        result = self._call({**self.inputs, "updates": updates})
        got, want = layout(result[0], skip=int(isinstance(result, Mixed))), layout(updates, skip=1)
        require(got == want, f"Updates of {want} come back as {got}.")
        if "state" in self.inputs:
            got, want = layout(self.result.state), layout(self.inputs["state"])
            require(got == want, f"A state of {want} comes back as {got}.")

    def pytree(self) -> None:
        fresh = {name: value for name, value in self.inputs.items() if name != "state"}
        flat = {name: unnest(value) if isinstance(value, dict) else value for name, value in fresh.items()}
        nested = self._call(fresh)
        require_close(self._call(flat)[:2], (unnest(nested[0]), nested[1]), "Flattening the updates")

    def client_order(self) -> None:
        order = np.random.default_rng(0).permutation(self.n)
        result = self._call(_reordered(self.inputs, order))
        got, want = unnest(result[0]), unnest(self.result[0])
        if isinstance(result, Mixed):
            # Rows may come in any order, so long as they are the same rows.
            got, want = np.sort(got, axis=0), np.sort(want, axis=0)
        elif result.weights is not None:
            require_close(result.weights, np.asarray(self.result.weights)[order], "Reordering the clients")
        require_close(got, want, "Reordering the clients")

    def invalid_rows(self) -> None:
        rows, bad = samples.honest_rows(self.n, 0), samples.marked(self.n, max(self.f, 1))
        robust = self.f > 0 and (Input.F in self.rule.needs or bool(self.rule.requires))

        def error(result: Aggregate | Mixed) -> float:
            """How far the aggregate, or the furthest row that an honest client has a part in, is from their mean."""
            got = np.atleast_2d(unnest(result[0]))
            if isinstance(result, Mixed):
                got = got[~bad if result.mixing is None else np.asarray(result.mixing) @ ~bad > 0]
            return np.linalg.norm(got - rows[~bad].mean(axis=0), axis=1).max()

        for value in (np.nan, np.inf, 1e30):
            result = self._call({**self.inputs, "updates": nest(np.where(bad[:, None], value, rows))})
            case = f"With {bad.sum()} of {self.n} rows set to {value}"
            require(finite(result[:2]), f"{case}, the result is not finite.")
            require(finite(result[2:]) or not finite(self.result[2:]), f"{case}, the state is not finite.")
            _require_weights(result, case)
            if robust:
                allowed = pdist(rows[~bad]).max() + error(self._call({**self.inputs, "updates": nest(rows)}))
                require(
                    error(result) <= allowed,
                    f"{case}, the result is {error(result):.3g} from the honest mean, and {allowed:.3g} is allowed. "
                    "Such rows arrive as zeros: ask for `valid` and rank them last.",
                )

    def smallest_n(self) -> None:
        for f in self._values_of_f(0, 1) if Input.F in self.rule.needs else (0,):
            if n := self._first_legal(range(f + 1, MOST_CLIENTS), f):
                case, remedy = f"At n = {n} and f = {f}", "If it needs more clients, say so in `requires`."
                try:
                    result = self._call(self._round(n, f), f)
                except Exception as error:  # guards the user's rule
                    raise samples.Violation(f"{case}: {samples.explain(error)} {remedy}") from error
                require(finite(result[:2]), f"{case}, the result is not finite. {remedy}")
                _require_weights(result, case)

    def _after_an_honest_round(self, rows: np.ndarray, spread: float = 0.1, scale: float = 1.0) -> Supplied:
        """The inputs of a round with these rows, in which all that is shaped like an update is times `scale`."""

        def inputs(rows: np.ndarray) -> Supplied:
            own = {name: value for name, value in self.inputs.items() if name != "state"} | {"updates": nest(rows)}
            return own | {name: optax.tree.scale(scale, own[name]) for name in own.keys() & LIKE_AN_UPDATE}

        if Input.STATE not in self.rule.needs:
            return inputs(rows)
        return inputs(rows) | {"state": self._call(inputs(samples.honest_rows(self.n, 10, spread))).state}

    def _attacked(self, factor: float, spread: float = 0.1) -> tuple[np.ndarray, np.ndarray]:
        """Rows in which the attackers' are times this factor, and the honest ones' mean."""
        rows, bad = samples.honest_rows(self.n, 0, spread), samples.marked(self.n, max(self.f, 1))
        return np.where(bad[:, None], factor * rows, rows), rows[~bad].mean(axis=0)

    def scale(self) -> None:
        for factor in (1.0, BLATANT):
            rows = self._attacked(factor)[0]
            want = unnest(self._call(self._after_an_honest_round(rows))[0])
            for scale in SCALES:
                got = unnest(self._call(self._after_an_honest_round(rows, scale=scale))[0]) / scale
                gap = np.linalg.norm(got - want) / np.max([np.linalg.norm(want), np.linalg.norm(got), 1e-30])
                require(
                    gap <= 0.02,
                    f"Updates times {scale:g} change the result by {gap:.0%} beyond that factor, so a default is in "
                    "absolute units. Derive it from the round, as from the median length.",
                )

    def attackers_rows(self) -> None:
        rows = samples.honest_rows(self.n, 0)
        mean, rows[0] = rows[1:].mean(axis=0), BLATANT * rows[0]
        inputs = self._after_an_honest_round(rows)
        results = (self._call(_reordered(inputs, np.roll(np.arange(self.n), place))) for place in range(self.n))
        errors = np.array([np.linalg.norm(_step(result) - mean) for result in results])
        require(
            errors.max() <= 3 * np.median(errors) + np.linalg.norm(mean),
            f"An attacker in row {errors.argmax()} moves the result by {errors.max():.3g}, and in most rows by "
            f"{np.median(errors):.3g}. Rows come in a random order, so trust none for its place.",
        )

    def zero_updates(self) -> None:
        """Among honest rows that differ as much as real ones do, a zero row is about as central as any."""
        (rows, mean), honest = self._attacked(0.0, spread=1.0), self._attacked(1.0, spread=1.0)[0]
        stalled, usual = (_step(self._call(self._after_an_honest_round(own, 1.0))) @ mean for own in (rows, honest))
        require(
            stalled > usual / 4,
            f"With {max(self.f, 1)} of {self.n} updates at zero, the step along the honest mean is "
            f"{stalled / (usual or 1):.0%} of what it is without them.",
        )

    def blatant_attack(self) -> None:
        """A pre-aggregator must leave the rule after it a majority of rows that the attackers have not reached."""
        rows, mean = self._attacked(BLATANT)
        result, plain = self._call(self._after_an_honest_round(rows)), np.linalg.norm(rows.mean(axis=0) - mean)
        errors = np.linalg.norm(np.atleast_2d(unnest(result[0])) - mean, axis=1)
        unchanged = isinstance(result, Mixed) and result.mixing is None and np.allclose(unnest(result[0]), rows)
        require(
            np.median(errors) < plain / 2 and not unchanged,
            f"With {max(self.f, 1)} of {self.n} updates times {BLATANT:g}, it does little better than the plain mean.",
        )


def _step(result: Aggregate | Mixed) -> np.ndarray:
    """The aggregate, or what a median would make of a pre-aggregator's rows."""
    return np.median(np.atleast_2d(unnest(result[0])), axis=0)


def _reordered(inputs: Supplied, order: np.ndarray) -> Supplied:
    changed = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Evidence):
            changed[name] = Evidence(value.anchor_probs[order], value.anchor_labels, value.local_accuracy[order])
        elif name in ("updates", "num_samples", "client_ids"):
            changed[name] = jax.tree.map(lambda leaf: leaf[order], value)
    return changed


def _require_weights(result: Aggregate | Mixed, case: str) -> None:
    if result[1] is None:
        return
    weights = np.asarray(result[1], np.float64)
    totals = weights.sum(axis=-1)
    require((weights >= 0).all(), f"{case}, a weight is {weights.min():.3g}; none may be negative.")
    if isinstance(result, Mixed):
        require(np.allclose(totals, 1, atol=1e-4), f"{case}, a row of the mixing matrix does not sum to 1.")
    elif totals == 0:
        require(not unnest(result.update).any(), f"{case}, the weights are all 0, but the step is not.")
    else:
        require(abs(totals - 1) <= 1e-4, f"{case}, the weights sum to {totals:.5g}, not to 1.")
