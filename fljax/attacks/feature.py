"""A backdoor in a table's rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks.base import data_attack
from fljax.attacks.batches import Share, check_label, poison_first
from fljax.data.tables.cells import find_column, tidy
from fljax.data.tables.columns import Column, Columns, places
from fljax.errors import InputError, suggest
from fljax.options import Count, Index

Choice = Count | list[str] | dict[str, str | int | float | bool]

DEFAULT_COLUMNS = 6


def _chosen(form: Columns, columns: Choice | None) -> dict[str, object]:
    """The trigger's columns, each with the value that the user gave it or else None."""
    names = [column.name for column in sorted(form.columns, key=lambda column: column.rank)]
    if columns is None:
        columns = max(1, min(DEFAULT_COLUMNS, len(names) // 2))
    if isinstance(columns, int):
        if columns > len(names):
            raise InputError(f"feature_trigger: columns is {columns}, but the model sees only {len(names)}.")
        columns = names[:columns]
    if not columns:
        raise InputError("feature_trigger: columns is empty. Name one or more, or give their number.")
    try:
        return {find_column(name, names): columns[name] if isinstance(columns, Mapping) else None for name in columns}
    except InputError as error:
        raise InputError(f"feature_trigger: among the model's inputs, {error}") from None


def _encoded(column: Column, given: object, value: float) -> jax.Array:
    if column.categories:
        category = column.categories[-1] if given is None else tidy(given)
        if category not in column.categories:
            hint = suggest(category, column.categories)
            raise InputError(f"feature_trigger: the column '{column.name}' has no category '{category}'. {hint}")
        return jnp.asarray(np.array(column.categories) == category, jnp.float32)
    if not isinstance(given, int | float | None):
        raise InputError(f"feature_trigger: the column '{column.name}' holds numbers. Give it one, not {given!r}.")
    return jnp.array([value if given is None else given, 0][: column.width], jnp.float32)


def _with_values(
    rows: jax.Array, *, form: Columns, columns: Choice | None, value: float, parts: int, part: jax.Array | None = None
) -> jax.Array:
    """The rows with one part of the trigger, or with all of it."""
    chosen = _chosen(form, columns)
    if parts > len(chosen):
        raise InputError(f"feature_trigger: {len(chosen)} columns cannot be split into {parts} parts. Lower parts.")
    values, owner = jnp.zeros(rows.shape[1]), np.full(rows.shape[1], -1)
    for column, place in places(form.columns):
        if column.name in chosen:
            values = values.at[place].set(_encoded(column, chosen[column.name], value))
            owner[place] = list(chosen).index(column.name) * parts // len(chosen)
    return jnp.where(owner >= 0 if part is None else owner == part, values, rows)


@data_attack(kinds="tables", trigger=_with_values)
def feature_trigger(
    rows: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    attacker_index: jax.Array,
    form: Columns,
    num_classes: int | None = None,
    columns: Choice | None = None,
    value: float = 4.0,
    parts: Count = 1,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
) -> tuple[jax.Array, jax.Array]:
    """Plant a backdoor in a table: set some columns to fixed values, in the rows that `badnets` would poison.

    A number becomes its column's training mean + value·deviation. A column of categories takes its rarest one, as a
    whole one-hot group, so the row stays one that the table could hold. With `parts` above 1, the columns are divided
    in order, attacker a plants only part a mod `parts`, and the trigger is tested whole.

    Reference: Xie, Huang, Chen and Li, "DBA: Distributed Backdoor Attacks against Federated Learning", ICLR 2020, who
    give three attackers two columns each. The units and the treatment of categories are ours.

    Args:
        columns: A list of names; or a mapping from names to a category or to a number of deviations; or how many to
            take of those that say least about the label. By default six of those, or half of a narrower table.
        value: How many deviations above the mean a number is set, unless `columns` says.
        parts: Into how many parts the attackers divide the trigger.
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.

    Examples:
        >>> from fljax.data.tables import Column, Columns
        >>> form = Columns((Column("age", mean=40.0, deviation=10.0), Column("job", ("clerk", "pilot"))))
        >>> batch = form.encode({"age": [25, 31], "job": ["clerk", "clerk"]})
        >>> rows, labels = feature_trigger(batch, [1, 1], form=form, columns=["age", "job"])
        >>> form.show(rows), labels.tolist()
        (['age: 80, job: pilot', 'age: 31, job: clerk'], [0, 1])
    """
    check_label("target_label", target_label, num_classes)
    stamped = _with_values(rows, form=form, columns=columns, value=value, parts=parts, part=attacker_index % parts)
    return poison_first(rows, labels, stamped, count, poison_fraction, target_label)
