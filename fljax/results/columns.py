"""The columns of the result tables. Stored files are read by name, so a result that lacks a later column opens."""

KEYS = ("cell", "dataset", "model", "aggregator", "attack", "seed")
METRICS = ("accuracy", "loss", "ece", "worst_client_accuracy", "asr", "ttlr")
DIAGNOSTICS = ("attackers", "attacker_weight", "invalid_rows", "weight_entropy")

CELL_COLUMNS = (*KEYS, "status", "provenance", "rounds", *METRICS)
HISTORY_COLUMNS = ("round", *METRICS, *DIAGNOSTICS)
ROUND_COLUMNS = (*KEYS, *HISTORY_COLUMNS)
FACT_COLUMNS = ("num_classes", "f", "clean", "backdoor", "reference", "seen_in_fitting", "error", "environment")
STATUSES = ("done", "diverged", "failed", "incomplete")
