"""The columns of the result tables. Stored files are read by name, so a result that lacks a later column opens."""

KEYS = ("cell", "dataset", "model", "aggregator", "attack", "seed")
METRICS = (
    *("accuracy", "loss", "ece", "worst_client_accuracy", "asr", "ttlr"),
    *("asr_unattacked", "val_accuracy", "balanced_accuracy", "macro_f1", "auc", "perplexity"),
)
"""What an evaluation measures."""
SPENDING = ("epsilon", "delta", "noise_multiplier", "bytes_sent")
"""What follows from a cell's settings and draws. Only studies with `privacy` or `clients.send` have these."""
OF_SOME = (
    *("worst_node_accuracy", "consensus_distance", "personal_accuracy", "personal_asr"),
    *("rmse", "mae", "r2"),
)
"""What only studies with a topology, with personal models or of regression measure."""
DETECTION = ("tpr", "fpr", "clean_fpr")
OUTCOMES = (*DETECTION, "peak_asr", "lifespan", "lifespan_censored")
"""What a cell's rounds tell together."""
FIGURES = (*METRICS, *OUTCOMES)
DIAGNOSTICS = ("attackers", "attacker_weight", "invalid_rows", "weight_entropy")

CELL_COLUMNS = (*KEYS, "status", "provenance", "rounds", *FIGURES)
HISTORY_COLUMNS = ("round", *METRICS, *DIAGNOSTICS)
ROUND_COLUMNS = (*KEYS, *HISTORY_COLUMNS)
CLIENT_COLUMNS = ("round", "client", "malicious", "weight", "rejected", "update_norm")
FACT_COLUMNS = (
    *("num_classes", "f", "clean", "backdoor", "reference", "seen_in_fitting", "error", "environment"),
    *("attack_start", "attack_stop", "attack_every", "eval_every", "lifespan_threshold", "majority_share"),
    "server_data",
)
STATUSES = ("done", "diverged", "failed", "incomplete")

RECORDED = "recorded/"
"""What stands before the name of a value that a rule or attack recorded."""
CHOSEN = "chosen"
"""Under `tune:`, whether a cell has its rule's chosen settings. The tuned keys' columns come after it."""
TAKEN = frozenset(
    (
        *CELL_COLUMNS,
        *SPENDING,
        *OF_SOME,
        *HISTORY_COLUMNS,
        *CLIENT_COLUMNS,
        *FACT_COLUMNS,
        CHOSEN,
        "label",
        "clients",
        "weights",
        "recall",
    )
) | {"client_accuracy", "model_finite", "outputs_finite", "variances_positive", "honest_alive", "partition", "metrics"}
"""Names that a user's metric cannot have."""
