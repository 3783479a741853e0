# The 500 cells of Mazumdar, Rakesh and Samanta (arXiv 2608.11423), with the datasets and models that the study is
# described with. robustfl_bench.yaml has those of the authors' published code.
rounds: 500
partition: {name: dirichlet, alpha: 1.0}
clients: {total: 20, per_round: 10, epochs: 1, batch_size: 64, lr: 0.003, momentum: 0.9, weight_decay: 5e-4}
attackers: {fraction: 0.25, sampling: random}
server: {f: 2, lr: 1.0, root_size: 256, root_batch_size: 256, anchor_size: 4096, buffers: joint}
eval: {every: 10}
seed: 1
matrix:
  dataset:
    - {name: mnist, augment: true}
    - {name: fashion_mnist, augment: true}
    - {name: cifar10, augment: true}
    - {name: cifar100, augment: true}
    - {name: svhn, augment: true}
  model: [cnn2, cnn4, resnet18, mobilenet_v2, densenet121]
  aggregator: [fedavg, trimmed_mean, krum, {name: fltrust, server.root_epochs: 1}, fedpareto]
  attack: [none, {name: sign_flip, scale: 1}, {name: gaussian, std: 0.5}, badnets]
