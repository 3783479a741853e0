# The setting of Wan and Chen (arXiv 2102.05257) on a subset of MNIST. docs/attention.md has its results.
dataset: {name: mnist, train_size: 4000, test_size: 2000}
model: lenet
rounds: 20
partition: {name: dirichlet, alpha: 0.9}
clients: {total: 10, per_round: 10, batch_size: 32, lr: 0.1, momentum: 0.5}
server: {root_size: 0, anchor_size: 1000}
eval: {every: 10}
matrix:
  aggregator:
    - attention
    - fedavg
    - median
    - geometric_median
    - {name: multi_krum, f: 3, m: 6}    # 10 clients allow no larger f; keeping 6 leaves room for 4 attackers
    - foolsgold
    - {name: attention, label: untrained, fit: {steps: 0}}
    - {name: attention, label: components and L1, fit: {profiles: false, caution: 0, evenness: 0}}
    - {name: attention, label: no omniscient, fit: {attacks: [&flip {name: label_flip, mode: directed}, badnets]}}
    - {name: attention, label: no label flip, fit: {attacks: [omniscient, badnets]}}
    - {name: attention, label: no badnets, fit: {attacks: [omniscient, *flip]}}
  attack: [none, omniscient, *flip, badnets]
  attackers.fraction: [0.1, 0.2, 0.3, 0.4]
  seed: [1, 2, 3]
exclude:
  - {attack: none, attackers.fraction: [0.2, 0.3, 0.4]}
  - {aggregator: [fedavg, median, geometric_median, multi_krum, foolsgold, components and L1], attack: label_flip}
  # An encoder that was fitted without an attack meets only that attack.
  - {aggregator: no omniscient, attack: [none, label_flip, badnets]}
  - {aggregator: no label flip, attack: [none, omniscient, badnets]}
  - {aggregator: no badnets, attack: [none, omniscient, label_flip]}
