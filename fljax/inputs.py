"""The table of inputs: all that a rule or an attack can ask for by naming it as a parameter.

The engine computes an input only for a cell that asks for it. A new one is a row here, and a value in `Round.inputs`.
"""

import enum
from typing import NamedTuple


class Taker(enum.Flag):
    """The kinds of function that can be given an input."""

    AGGREGATOR = enum.auto()
    PRE_AGGREGATOR = enum.auto()
    ATTACK = enum.auto()
    DATA_ATTACK = enum.auto()
    RULE = AGGREGATOR | PRE_AGGREGATOR
    ANY = RULE | ATTACK | DATA_ATTACK


class Row(NamedTuple):
    type: str
    meaning: str
    takers: Taker
    cost: str = ""
    """What asking for it adds to a round, if that is worth a thought."""
    slow: bool = False
    """Whether that can take as long as the clients' training."""
    per_client: bool = False
    """Whether it loses its meaning once rows are mixed."""
    on_device: bool = False
    """Whether it holds functions, which one with `host=True` cannot call."""


class Input(enum.StrEnum):
    """A parameter's name, which it equals as a string."""

    F = enum.auto()
    VALID = enum.auto()
    NUM_SAMPLES = enum.auto()
    CLIENT_IDS = enum.auto()
    STALENESS = enum.auto()
    NUM_CLIENTS = enum.auto()
    GOSSIP = enum.auto()
    MIXING_WEIGHTS = enum.auto()
    MALICIOUS = enum.auto()
    KEY = enum.auto()
    ROUND = enum.auto()
    NUM_ROUNDS = enum.auto()
    STATE = enum.auto()
    GLOBAL_PARAMS = enum.auto()
    PREVIOUS_UPDATE = enum.auto()
    TRAINABLE = enum.auto()
    SHAPES = enum.auto()
    SERVER_LR = enum.auto()
    CLIENT_LR = enum.auto()
    INSPECTOR = enum.auto()
    ROOT_UPDATE = enum.auto()
    EVIDENCE = enum.auto()
    REPORTED_EVIDENCE = enum.auto()
    DEFENCE = enum.auto()
    ATTACKER_LOSS = enum.auto()
    BACKDOOR_LOSS = enum.auto()
    NUM_CLASSES = enum.auto()
    ATTACKER_INDEX = enum.auto()
    COUNT = enum.auto()
    PIXEL_MEAN = enum.auto()
    PIXEL_STD = enum.auto()
    FORM = enum.auto()
    WITHHELD = enum.auto()


TABLE = {
    Input.F: Row("int, static", "The number of attackers that the rule assumes.", Taker.RULE | Taker.ATTACK),
    Input.VALID: Row("(n,) bool", "False for a row with a non-finite entry or a norm above 1e15.", Taker.RULE),
    Input.NUM_SAMPLES: Row("(n,)", "Each client's training examples; 0 for an invalid row.", Taker.RULE),
    Input.CLIENT_IDS: Row("(n,) int", "Each row's client.", Taker.RULE | Taker.ATTACK, per_client=True),
    Input.STALENESS: Row(
        "(n,) int", "How many rounds old each client's start model is.", Taker.RULE | Taker.ATTACK, per_client=True
    ),
    Input.NUM_CLIENTS: Row("int, static", "How many clients there are in all.", Taker.RULE),
    Input.GOSSIP: Row(
        "bool, static",
        "True under a `topology`, where the rows are models minus the node's own. Zero can then be trusted.",
        Taker.AGGREGATOR,
    ),
    Input.MIXING_WEIGHTS: Row(
        "(n,)",
        "Under a `topology`, a node's weights for its neighbourhood. An attack that asks gets each node's rows.",
        Taker.ATTACK,
    ),
    Input.MALICIOUS: Row("(n,) bool", "The attackers' rows.", Taker.ATTACK),
    Input.KEY: Row("random key", "A key for this round, or for a data attack this batch.", Taker.ANY),
    Input.ROUND: Row("int", "The round's number, from 1.", Taker.ANY),
    Input.NUM_ROUNDS: Row(
        "int, static",
        "How many rounds the cell has; None in a direct call.",
        Taker.AGGREGATOR | Taker.ATTACK,
        cost="no going on from a shorter cell",
    ),
    Input.STATE: Row(
        "pytree",
        "What the function returned last round, or what its `init` made. For a data attack, what `adapt` returned.",
        Taker.ANY,
    ),
    Input.GLOBAL_PARAMS: Row("update", "The global model.", Taker.RULE | Taker.ATTACK),
    Input.PREVIOUS_UPDATE: Row("update", "The global model's last step.", Taker.ATTACK),
    Input.TRAINABLE: Row(
        "update of bool",
        "False for batch-norm statistics under `buffers: joint`.",
        Taker.RULE | Taker.ATTACK,
    ),
    Input.SHAPES: Row(
        "pytree, static",
        "The `shape` of each of an update's tensors, in the order in which a flat row holds them.",
        Taker.ATTACK,
        on_device=True,
    ),
    Input.SERVER_LR: Row("float", "The server's factor on the aggregate.", Taker.ATTACK),
    Input.CLIENT_LR: Row("float", "The clients' learning rate in this round.", Taker.RULE),
    Input.INSPECTOR: Row(
        "Inspector",
        "Runs the model that an update describes, on the anchor set or on any inputs.",
        Taker.RULE,
        cost="a pass over the inputs, at each call",
        slow=True,
        on_device=True,
    ),
    Input.ROOT_UPDATE: Row(
        "update",
        "The update that the server gets by training on its root set, for as many steps as a client.",
        Taker.RULE,
        cost="one more client",
    ),
    Input.EVIDENCE: Row(
        "Evidence",
        "How global model + submitted update behaves.",
        Taker.AGGREGATOR,
        cost="n passes over the anchor set",
        slow=True,
        per_client=True,
    ),
    Input.REPORTED_EVIDENCE: Row(
        "Evidence",
        "How the local model behaves, before an attack changed its update.",
        Taker.AGGREGATOR,
        cost="n passes over the anchor set",
        slow=True,
        per_client=True,
    ),
    Input.DEFENCE: Row(
        "rows -> Aggregate",
        "The cell's real pre-aggregators and rule over their live state, which probing never advances. A verdict "
        "without weights shows as equal weights.",
        Taker.ATTACK,
        cost="the rule's, at each call",
        on_device=True,
        slow=True,
    ),
    Input.ATTACKER_LOSS: Row(
        "update -> float",
        "The loss on the attackers' examples after the server applies that aggregate.",
        Taker.ATTACK,
        cost="a pass over 256 examples, at each call",
        on_device=True,
    ),
    Input.BACKDOOR_LOSS: Row(
        "update -> float",
        "The same, on those of the examples that the cell's data attack poisons, as it poisons them.",
        Taker.ATTACK,
        cost="a pass over 128 examples, at each call",
        on_device=True,
    ),
    Input.NUM_CLASSES: Row("int, static", "How many classes the dataset has.", Taker.DATA_ATTACK),
    Input.ATTACKER_INDEX: Row("int", "Which of the attackers this is, from 0.", Taker.DATA_ATTACK),
    Input.COUNT: Row("int", "How many of the batch's examples are real. They come first.", Taker.DATA_ATTACK),
    Input.PIXEL_MEAN: Row("(channels,)", "Taken from the images after the attack.", Taker.DATA_ATTACK),
    Input.PIXEL_STD: Row("(channels,)", "Divides the images after that.", Taker.DATA_ATTACK),
    Input.FORM: Row(
        "Form",
        "What an example is, such as a table's columns or a text's vocabulary.",
        Taker.DATA_ATTACK,
        on_device=True,
    ),
    Input.WITHHELD: Row("(k, ...)", "The training inputs that its `withhold` took.", Taker.DATA_ATTACK),
}


def supplied_to(taker: Taker) -> frozenset[str]:
    """The names that this kind of function can ask for."""
    return frozenset(name.value for name, row in TABLE.items() if taker in row.takers)


LOSSES = frozenset({Input.ATTACKER_LOSS.value, Input.BACKDOOR_LOSS.value})
"""These need a sample of the attackers' examples, and the server's optimiser."""
ANCHORED = frozenset({Input.EVIDENCE, Input.REPORTED_EVIDENCE, Input.INSPECTOR})
"""These need the anchor set."""
PER_CLIENT = frozenset(name.value for name, row in TABLE.items() if row.per_client)
ON_DEVICE = frozenset(name.value for name, row in TABLE.items() if row.on_device)
SLOW = frozenset(name.value for name, row in TABLE.items() if row.slow)
