# What privacy and compression cost five rules, and whether they stop a backdoor. docs/guides/privacy.md has the results.
dataset: fashion_mnist_small
model: {name: mlp, hidden: [32]}
rounds: 30
clients: {total: 10, per_round: 10, lr: 0.02}
attackers: {count: 2}
attack: badnets
eval: {every: 30}
matrix:
  aggregator: [fedavg, median, trimmed_mean, krum, centered_clipping]
  privacy:
    - null
    - {level: example, clip: 2, epsilon: 20}
    - {level: example, clip: 2, epsilon: 6}
    - {level: example, clip: 2, epsilon: 2}
  clients.send:
    - none
    - qsgd
    - {name: sign, error_feedback: true}
    - {name: top_k, share: 0.003, error_feedback: true}
  seed: [1, 2, 3]
exclude:    # one of the two at a time
  - {privacy.level: example, clients.send: [qsgd, sign, top_k]}
