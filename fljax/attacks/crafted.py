"""Attacks crafted from the honest updates, with no knowledge of the rule.

μ and σ are the coordinate-wise mean and sample deviation of the valid honest updates hᵢ.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from fljax import tree
from fljax.aggregators.geometry import divide
from fljax.attacks.base import Attacked, attack
from fljax.attacks.rows import Honest, honest_rows, unit
from fljax.errors import InputError
from fljax.options import Fraction, Index, Positive

Perturbation = Literal["std", "unit", "sign"]


@attack(flat=True)
def ipm(updates: jax.Array, *, malicious: jax.Array, tau: float = 2.0) -> jax.Array:
    """Inner product manipulation: send a negative multiple of the honest mean.

    Sends −τμ, where μ is the honest mean. With a attackers among n, the plain mean reverses once τ > (n − a)/a.

    Reference: Xie, Koyejo and Gupta, "Fall of Empires", UAI 2019.

    Args:
        tau: τ, the multiple of the honest mean.

    Examples:
        >>> import jax.numpy as jnp
        >>> ipm(jnp.array([[1.0], [3.0], [0.0]]), malicious=jnp.array([False, False, True])).updates.tolist()
        [[1.0], [3.0], [-4.0]]
    """
    return -tau * honest_rows(updates, malicious).mean


def _derived_tau(malicious: jax.Array) -> jax.Array:
    n = len(malicious)
    if n <= 2:
        return jnp.zeros(())
    attackers = jnp.clip(jnp.sum(malicious), 1, n // 2)
    supporters = n // 2 + 1 - attackers
    return ndtri((n - attackers - supporters) / (n - attackers))


@attack(flat=True)
def alie(updates: jax.Array, *, malicious: jax.Array, tau: float | Literal["auto"] = 1.5) -> jax.Array:
    """A little is enough: shift every coordinate by a few honest deviations.

    Sends μ + τσ, where μ and σ are the honest mean and sample deviation. `tau: auto` derives τ from n and the a
    attackers present: τ = Φ⁻¹((n − a − s)/(n − a)) with s = ⌊n/2⌋ + 1 − a. More than ⌊n/2⌋ attackers count as ⌊n/2⌋,
    and n ≤ 2 gives 0. The derived value is weak for small n: at n = 10 and a = 2 it is 0, which does no harm.

    Reference: Baruch, Baruch and Goldberg, "A Little Is Enough", NeurIPS 2019.

    Args:
        tau: τ, the shift in deviations, or `auto`.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[1.0], [3.0], [5.0], [0.0]])
        >>> round(alie(updates, malicious=jnp.arange(4) == 3).updates[3].item(), 3)
        6.0
    """
    honest = honest_rows(updates, malicious)
    return honest.mean + (_derived_tau(malicious) if isinstance(tau, str) else tau) * honest.std


def _direction(honest: Honest, perturbation: Perturbation) -> jax.Array:
    return -unit({"std": honest.std, "unit": honest.mean, "sign": jnp.sign(honest.mean)}[perturbation])


@attack(flat=True)
def min_max(updates: jax.Array, *, malicious: jax.Array, perturbation: Perturbation = "std") -> jax.Array:
    """Go as far as possible while no further from any honest update than two of them are from each other.

    Sends m = μ + γp with the largest γ ≥ 0 such that maxᵢ‖m − hᵢ‖ ≤ maxᵢⱼ‖hᵢ − hⱼ‖, over the honest updates hᵢ with
    mean μ and deviation σ. The direction p is −σ (`std`), −μ (`unit`) or −sign(μ) (`sign`). γ has a closed form.

    Reference: Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021.

    Args:
        perturbation: The direction p: `std`, `unit` or `sign`.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[1.0], [2.0], [6.0], [0.0]])
        >>> round(min_max(updates, malicious=jnp.arange(4) == 3).updates[3].item(), 3)
        1.0
    """
    honest = honest_rows(updates, malicious)
    direction = _direction(honest, perturbation)
    diameter = jnp.max(honest.squared_distances(), where=honest.mask[:, None] & honest.mask, initial=0)
    along = tree.dots(honest.centred, direction)
    # The positive root of ‖γp − (hᵢ − μ)‖² = diameter, for each i.
    reach = along + jnp.sqrt(jnp.maximum(along**2 - tree.squared_norms(honest.centred) + diameter, 0))
    gamma = jnp.min(reach, where=honest.mask, initial=jnp.sqrt(diameter))
    return honest.mean + gamma * direction


@attack(flat=True)
def min_sum(updates: jax.Array, *, malicious: jax.Array, perturbation: Perturbation = "std") -> jax.Array:
    """Go as far as possible while the squared distances to the honest updates sum to no more than one of theirs.

    Sends m = μ + γp with the largest γ such that Σᵢ‖m − hᵢ‖² ≤ maxⱼ Σᵢ‖hⱼ − hᵢ‖², which gives ‖γp‖ = maxᵢ‖hᵢ − μ‖.
    The direction p is as in `min_max`. The bound is the paper's; its authors' code takes the smallest honest sum.

    Reference: Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021.

    Args:
        perturbation: The direction p: `std`, `unit` or `sign`.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[2.0], [3.0], [7.0], [0.0]])
        >>> round(min_sum(updates, malicious=jnp.arange(4) == 3).updates[3].item(), 3)
        1.0
    """
    honest = honest_rows(updates, malicious)
    return honest.mean + jnp.max(tree.norms(honest.centred)) * _direction(honest, perturbation)


@attack(flat=True)
def rop(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    previous_update: jax.Array,
    server_lr: float,
    z: Positive = 1.0,
    angle: float = 90.0,
    relocation: Fraction = 1.0,
    history: Fraction = 0.9,
) -> jax.Array:
    """Relocated orthogonal perturbation: go sideways from the last aggregate, which centered clipping trusts.

    With m the last aggregate and μ the honest mean, the reference is r = λm + (1 − λ)μ. The direction p lies at `angle`
    to r, in the plane of r and the vector of ones. Sends ρm + (1 − ρ)μ + z‖σ‖p.

    Departures: the authors' z is a length in units of gradients. Here it is in units of the honest deviation's length.
    m is the global model's last step over the server's rate, which is the last aggregate under the default optimiser.

    Reference: Özfatura, Özfatura, Küpçü and Gündüz, "Byzantines Can Also Learn From History", IEEE TIFS 2024.

    Args:
        z: The perturbation's length.
        angle: In degrees. At 180 the attack pulls straight back.
        relocation: ρ. At 0 the attack starts from the honest mean.
        history: λ, the last aggregate's share of the reference.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates, malicious = jnp.array([[1.0, 0.0], [3.0, 0.0], [5.0, 0.0], [0.0, 0.0]]), jnp.arange(4) == 3
        >>> rop(updates, malicious=malicious, previous_update=jnp.array([4.0, 0.0])).updates[3].round(3).tolist()
        [4.0, 2.0]
    """
    honest, last = honest_rows(updates, malicious), previous_update / server_lr
    reference = unit(history * last + (1 - history) * honest.mean)
    sideways, radians = unit(1 - reference * jnp.sum(reference)), jnp.deg2rad(angle)
    direction = jnp.sin(radians) * sideways + jnp.cos(radians) * reference
    return relocation * last + (1 - relocation) * honest.mean + z * honest.spread * direction


class Victim(NamedTuple):
    """Whom `mimic` copies."""

    client: jax.Array
    """-1 until it is chosen."""
    direction: jax.Array
    """The top direction of variance at that time, turned towards that client."""


def _no_victim(updates: jax.Array) -> Victim:
    return Victim(jnp.int32(-1), jnp.zeros_like(updates[0]))


def _most_extreme(honest: Honest, client_ids: jax.Array) -> Victim:
    rows = jax.lax.stop_gradient(divide(honest.centred, jnp.max(tree.norms(honest.centred))))
    along = jnp.linalg.eigh(jnp.matmul(rows, rows.T, precision="highest"))[1][:, -1]
    row = jnp.argmax(jnp.where(honest.mask, jnp.abs(along), -1))
    return Victim(jnp.int32(client_ids[row]), unit(tree.weighted_sum(rows, along * along[row])))


@attack(flat=True, init=_no_victim, revision=2)
def mimic(
    updates: jax.Array, *, malicious: jax.Array, client_ids: jax.Array, state: Victim, index: Index | None = None
) -> Attacked:
    """Copy one honest client throughout, so that its data counts too much.

    In the first round of attack, the attackers choose the honest client that lies furthest along the top direction of
    the honest updates' variance. In a round without that client, they copy the one that lies furthest the same way.

    Departures: the authors estimate that direction from a random one, by default in a single step, and so often copy a
    less extreme client. Here it is exact for the first round.

    Reference: Karimireddy, He and Jaggi, "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing",
    ICLR 2022.

    Args:
        index: Copy the round's honest client with this place by identity, from 0, as ByzFL does; or the last of fewer.

    Examples:
        >>> import jax.numpy as jnp
        >>> mimic(jnp.array([[0.0], [1.0], [2.0], [7.0]]), malicious=jnp.arange(4) == 0).updates.tolist()
        [[7.0], [1.0], [2.0], [7.0]]
    """
    honest, client_ids = honest_rows(updates, malicious), jnp.asarray(client_ids)
    if index is None:
        due = (state.client < 0) & jnp.any(malicious) & jnp.any(honest.mask & ~malicious)
        state = jax.lax.cond(due, lambda: _most_extreme(honest, client_ids), lambda: state)
        reach = jnp.where(client_ids == state.client, jnp.inf, tree.dots(honest.centred, state.direction))
        row = jnp.argmax(jnp.where(honest.mask, reach, -jnp.inf))
    elif index < len(updates):
        by_identity = jnp.lexsort((client_ids, ~honest.mask))
        row = by_identity[jnp.clip(jnp.sum(honest.mask) - 1, 0, index)]
    else:
        raise InputError(f"mimic: index is {index}, but a round has {len(updates)} updates. Choose a smaller one.")
    return Attacked(jnp.where(honest.mask[row], updates[row], 0), state)
