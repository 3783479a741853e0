# Release 49ac296 began this study, and was stopped before its end. tiny.npz holds tests.tiny.arrays().
dataset: tiny.npz
plugins: [linear.py]
model: linear
aggregator: foolsgold
rounds: 3
clients: {total: 8, per_round: 5, batch_size: 16, algorithm: scaffold}
server: {root_size: 24, anchor_size: 40, optimizer: fedadam}
execution: {checkpoint_seconds: 0}
matrix:
  attack: [neurotoxin]
