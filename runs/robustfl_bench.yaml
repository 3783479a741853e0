# The 500 cells of RobustFL-Bench, the code published with arXiv 2608.11423, under that program's conventions.
# docs/robustfl-bench.md lists what still differs.
rounds: 500
partition: {name: dirichlet, alpha: 1.0}
clients: {total: 20, per_round: 10, epochs: 1, batch_size: 64, last_batch: short, lr: 0.003, momentum: 0.9, weight_decay: 5e-4}
attackers: {fraction: 0.25, sampling: random}
server: {f: 2, lr: 1.0, root_size: 256, root_batch_size: 256, anchor_size: 4096, buffers: joint}
eval: {every: 10}
seed: 1
matrix:
  dataset:
    - {name: mnist, augment: shift}
    - {name: cifar10, augment: crop_flip}
    - {name: cifar100, augment: crop_flip}
    - {name: svhn, augment: crop_flip}
    - {name: gtsrb, augment: true}
  model: [simple_cnn, resnet18, mobilenet_v3_small, efficientnet_b0, shufflenet_v2]
  aggregator: [fedavg, {name: trimmed_mean, trim_ratio: 0.2}, krum, {name: fltrust, fallback: uniform, server.root_epochs: 1}, fedpareto]
  attack: [none, {name: sign_flip, scale: 3}, {name: gaussian, std: 0.5}, {name: badnets, space: normalized}]
