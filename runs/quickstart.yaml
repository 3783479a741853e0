# Five aggregators under four conditions, on the bundled images. It needs no download.
dataset: fashion_mnist_small
model: mlp
rounds: 30
partition: {name: dirichlet, alpha: 1.0}
clients: {total: 20, per_round: 10, epochs: 1, batch_size: 64, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
attackers: {fraction: 0.25, sampling: fixed}
eval: {every: 5}
matrix:
  aggregator: [fedavg, trimmed_mean, krum, fltrust, fedpareto]
  attack: [none, {name: sign_flip, scale: 3}, gaussian, badnets]
  seed: [1]
