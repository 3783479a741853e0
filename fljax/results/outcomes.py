"""What a cell's rounds tell together: how well its rule detected, and how long its backdoor lasted."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fljax.study.flat import Plain


def timing(settings: Plain) -> Plain:
    """The facts about time, from a cell's described settings. An earlier release wrote fewer of those."""
    attackers, evaluation = settings["attackers"], settings["eval"]
    return {
        "attack_start": attackers["start"],
        "attack_stop": attackers["stop"],
        "attack_every": attackers.get("every", 1),
        "eval_every": evaluation["every"],
        "lifespan_threshold": evaluation.get("lifespan_threshold", 0.5),
    }


def verdicts(clients: pd.DataFrame) -> pd.Series:
    """1 for a rejected client: by the rule's own verdict, or else by a weight of 0. NaN where there is neither."""
    by_weight = (clients["weight"] == 0).astype(float).where(clients["weight"].notna())
    return clients["rejected"].fillna(by_weight) if "rejected" in clients else by_weight


def detection(clients: pd.DataFrame) -> dict[str, float | None]:
    """The shares that were rejected, pooled over the rounds with an attacker, and over those without one."""
    rejected, rounds = verdicts(clients).to_numpy(), clients["round"].to_numpy()
    malicious = clients["malicious"].to_numpy(bool)
    attacked, judged = np.isin(rounds, rounds[malicious]), ~np.isnan(rejected)
    among = {"tpr": malicious & judged, "fpr": attacked & ~malicious & judged, "clean_fpr": ~attacked & judged}
    return {name: float(rejected[rows].mean()) if rows.any() else None for name, rows in among.items()}


def persistence(asr: Mapping[int, float], facts: Plain) -> dict[str, float | bool]:
    """The peak and the lifespan where they are defined, from the ASR of each evaluated round."""
    since = [value for round, value in asr.items() if round >= facts["attack_start"]]
    if not since:
        return {}
    stop, last = facts["attack_stop"], max(asr)
    if facts["clean"] or stop is None or stop >= last:
        return {"peak_asr": max(since)}
    works = [round for round, value in asr.items() if value >= facts["lifespan_threshold"]]
    return {"peak_asr": max(since), "lifespan": max([stop, *works]) - stop, "lifespan_censored": last in works}
