"""JAX's own settings that change results."""

import jax

import fljax
from fljax.results import store
from tests import tiny
from tests.study.test_matrix import cell_id


def test_each_changes_the_name_only_while_it_is_set():
    names = [cell_id()]
    for setting in (
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.enable_x64(True),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
    ):
        with setting():
            names.append(cell_id())
    assert len(set(names)) == 6
    assert cell_id() == names[0]


def test_the_provenance_records_them(tmp_path):
    with jax.default_matmul_precision("highest"):
        [cell] = fljax.run(tiny.study(rounds=1), tmp_path).cells["cell"]
    folder = store.Store(tmp_path).cell(cell)
    [attempt] = store.read_record(folder.path / store.PROVENANCE)["attempts"]
    assert attempt["jax_settings"] == {"jax_default_matmul_precision": "highest"}
    assert folder.summary()["environment"].endswith("jax_default_matmul_precision=highest")
