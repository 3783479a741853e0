# The sample benchmark of ByzFL (González et al., 2025). docs/reproduced.md has their figures beside fljax's.
# Their radius of 2 is in units of gradients, so here it is multiplied by the rate. Their sign flip is minus the honest mean.
# Their ALIE adds its shift to gradients, so here it is taken from the updates.
plugins: [plugins/papers_models.py]
dataset: mnist
model: caffe_lenet
rounds: 800
clients: {batch_size: 25, lr: 0.1, momentum: 0, weight_decay: 1e-4, algorithm: client_momentum}
attackers: {data: copied}
partition: similarity
aggregator: {name: trimmed_mean, pre: [{name: static_clipping, max_norm: 0.2}, nnm]}
server: {root_size: 0, anchor_size: 0}
eval: {every: 50}
matrix:
  partition.gamma: [1, 0.33, 0]
  attackers.count: [1, 2, 3, 4]
  clients: [{total: 11, per_round: 11}, {total: 12, per_round: 12}, {total: 13, per_round: 13}, {total: 14, per_round: 14}]
  attack: [{name: ipm, tau: 1}, opt_ipm, {name: opt_alie, delta: -10}]
  seed: [1]
exclude:    # ten clients are honest
  - {attackers.count: 1, clients.total: [12, 13, 14]}
  - {attackers.count: 2, clients.total: [11, 13, 14]}
  - {attackers.count: 3, clients.total: [11, 12, 14]}
  - {attackers.count: 4, clients.total: [11, 12, 13]}
