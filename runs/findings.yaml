# The study behind docs/findings.md: the paper's rules and conditions, small enough for two CPU cores.
rounds: 20
clients: {batch_size: 32}
server: {f: 2, anchor_size: 256}
eval: {every: 5}
matrix:
  dataset:
    - {name: mnist, train_size: 4500, test_size: 2000}
    - {name: fashion_mnist, train_size: 4500, test_size: 2000}
  model: [mlp, lenet]
  aggregator: [fedavg, trimmed_mean, krum, fltrust, fedpareto, fedpareto_verified]
  attack: [none, {name: sign_flip, scale: 3}, gaussian, badnets]
  attackers.sampling: [random, fixed]
  seed: [1, 2, 3]
