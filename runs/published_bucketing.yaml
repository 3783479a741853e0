# The mimic experiment of Karimireddy, He and Jaggi (ICLR 2022). docs/reproduced.md has their figures beside fljax's.
# Their radius and smoothing are in units of gradients, so here they are multiplied by the rate.
plugins: [plugins/bucketing_model.py]
dataset: mnist
model: bucketing_cnn
rounds: 600
clients: {total: 25, per_round: 25, steps: 1, batch_size: 32, holdout: 0, lr: 0.01, momentum: 0, weight_decay: 0}
attackers: {count: 5, data: copied}
attack: {name: mimic, index: 14}    # the client that their log of seed 0 shows copied
server: {root_size: 0, anchor_size: 0}
eval: {every: 300}
matrix:
  partition: [iid, {name: similarity, gamma: 0, label: sorted}]
  aggregator:
    - fedavg
    - krum
    - median
    - &rfa {name: geometric_median, nu: 0.001, iterations: 8, start: zero}
    - &clip {name: centered_clipping, tau: 0.1, iterations: 3}
    - {name: fedavg, pre: [bucketing]}
    - {name: median, pre: [bucketing]}
    - {<<: *rfa, pre: [bucketing]}
    - {<<: *clip, pre: [bucketing]}
  seed: [1]
