# The study in results/, which was stopped in its last cell. tiny.npz holds tests.tiny.arrays().
dataset: tiny.npz
plugins: [linear.py]
model: linear
aggregator: fedpareto
rounds: 3
clients: {total: 8, per_round: 5, batch_size: 16}
server: {root_size: 24, anchor_size: 40, optimizer: fedavgm}
eval: {every: 2}
matrix:
  clients.lr: [0.05, 1e20, 0.1]
  attack: [none, badnets]
exclude:
  - {clients.lr: [1e20, 0.1], attack: none}
