# Backdoors against defences: a warm start, an attack in rounds 11 to 30, and then 30 rounds in which it may fade.
dataset: fashion_mnist_small
model: {name: mlp, hidden: [16]}    # the leaderboard's task for images
clients: {total: 22, per_round: 11, epochs: 0.5, batch_size: 32}
server: {root_size: 128}
start_from: {rounds: 30}
rounds: 60
attackers: {count: 4, start: 11, stop: 30}
eval: {every: 2}
matrix:
  aggregator:
    - fedavg
    - median
    - multi_krum
    - norm_clipping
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
    - pgd
    - model_replacement
    - constrain_and_scale
    - a3fl
    - iba
