# The setting of Wan and Chen (arXiv 2102.05257) on a subset of MNIST. docs/attention.md has its results.
dataset: {name: mnist, train_size: 4000, test_size: 2000}
model: lenet
rounds: 20
partition: {name: dirichlet, alpha: 0.9}
clients: {total: 10, per_round: 10, batch_size: 32}
server: {root_size: 0, anchor_size: 1000}
eval: {every: 10}
matrix:
  aggregator:
    - attention
  attack: [none, omniscient, {name: label_flip, mode: directed}, badnets]
  attackers.fraction: [0.1, 0.2, 0.3, 0.4]
  seed: [1, 2, 3]
exclude:
  - {attack: none, attackers.fraction: [0.2, 0.3, 0.4]}
