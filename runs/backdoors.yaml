# Backdoors against defences: a warm start, an attack in rounds 11 to 30, and then 30 rounds in which it may fade.
dataset: fashion_mnist_small
model: mlp
start_from: {rounds: 30}
rounds: 60
attackers: {start: 11, stop: 30}
eval: {every: 2}
matrix:
  aggregator:
    - fedavg
    - median
    - multi_krum
    - {name: norm_clipping, max_norm: 0.5}    # about an honest update's length here
    - rlr
    - flame
    - foolsgold
    - fltrust
    - multi_metrics
    - alignins
    - lasa
    - sparsefed
    - fldetector
    - deepsight
    - zeno
    - flare
    - clipped_clustering
  attack:
    - none
    - badnets
    - dba
    - blended
    - edge_case
    - neurotoxin
    - {name: pgd, epsilon: 0.5}
    - model_replacement
    - constrain_and_scale
    - a3fl
    - iba
    - {name: iba, epsilon: 0.1}
