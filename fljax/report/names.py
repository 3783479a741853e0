"""The built-in rules and attacks as a paper spells them, for LaTeX and figures."""

import re

NAMES = {
    **{"fedavg": "FedAvg", "rlr": "RLR", "geometric_median": "Geometric Median", "median": "Median"},
    **{"centered_clipping": "Centered Clipping", "norm_clipping": "Norm Clipping", "signguard": "SignGuard"},
    **{"flame": "FLAME", "clipped_clustering": "Clipped Clustering", "trimmed_mean": "Trimmed Mean", "mars": "MARS"},
    **{"meamed": "MeaMed", "deepsight": "DeepSight", "caf": "CAF", "dnc": "DnC", "zeno": "Zeno", "flare": "FLARE"},
    **{"attention": "Attention", "attention_general": "Attention", "attention_paper": "Attention, as published"},
    **{"krum": "Krum", "multi_krum": "Multi-Krum", "bulyan": "Bulyan", "monna": "MoNNA", "fedpareto": "FedPareto"},
    **{"fedpareto_verified": "FedPareto, verified", "fldetector": "FLDetector", "scope": "Scope", "lasa": "LASA"},
    **{"multi_metrics": "Multi-Metrics", "alignins": "AlignIns", "fltrust": "FLTrust", "foolsgold": "FoolsGold"},
    **{"sparsefed": "SparseFed", "mda": "MDA", "smea": "SMEA", "majority_vote": "Majority Vote", "oracle": "Oracle"},
    **{"bucketing": "Bucketing", "nnm": "NNM", "arc": "ARC", "static_clipping": "Static Clipping"},
    **{"none": "No attack", "sign_flip": "Sign Flip", "gaussian": "Gaussian", "omniscient": "Omniscient"},
    **{"model_replacement": "Model Replacement", "nan": "NaN", "inf": "Inf", "badnets": "BadNets", "dba": "DBA"},
    **{"neurotoxin": "Neurotoxin", "label_flip": "Label Flip", "pgd": "PGD", "three_dfed": "3DFed", "3dfed": "3DFed"},
    **{"constrain_and_scale": "Constrain-and-Scale", "chameleon": "Chameleon", "ipm": "IPM", "alie": "ALIE"},
    **{"min_max": "Min-Max", "min_sum": "Min-Sum", "rop": "ROP", "mimic": "Mimic", "evade": "Evade", "mpaf": "MPAF"},
    **{"poisonedfl": "PoisonedFL", "fang_trimmed_mean": "Fang's Trim", "fang_krum": "Fang's Krum", "a3fl": "A3FL"},
    **{"feature_trigger": "Feature Trigger", "iba": "IBA", "opt_ipm": "Optimal IPM", "opt_alie": "Optimal ALIE"},
    **{"agr_tailored": "AGR-tailored", "adaptive": "Adaptive", "blended": "Blended", "edge_case": "Edge Case"},
    **{"word_trigger": "Word Trigger", "dissensus": "Dissensus"},
}
_NAME = "|".join(sorted(NAMES, key=len, reverse=True))
_OWN_LABEL = re.compile(
    rf"({_NAME})(\+({_NAME}))*(\(.*\))?( \(reference\)|:? (ASR|TTLR)(, unattacked)?|, personal|, worst node)?"
)
_LEADING = re.compile(rf"(?:^|(?<=\+)|(?<=pre=)|(?<=then=))({_NAME})(?![\w=])")


def proper(label: str) -> str:
    """A label that fljax made, such as `median(pre=nnm)`, with proper names. A user's own stays as it is."""
    return _LEADING.sub(lambda found: NAMES[found[1]], label) if _OWN_LABEL.fullmatch(label) else label
