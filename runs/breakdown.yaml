# How many attackers can a rule bear? The leaderboard's best ten and four classics, on its task for images and at their
# rates there. docs/leaderboard.md has the curves.
dataset: fashion_mnist_small
model: {name: mlp, hidden: [16]}
rounds: 100
clients: {total: 22, per_round: 11, epochs: 0.5, batch_size: 32, lr: 0.03}
attack: adaptive
server: {root_size: 128}
eval: {every: 100}
execution: {keep_state: false}
matrix:
  aggregator:
    - {name: attention, clients.lr: 0.1}
    - sparsefed
    - zeno
    - {name: centered_clipping, clients.lr: 0.1}
    - geometric_median
    - {name: trimmed_mean, pre: [arc, nnm], label: trimmed_mean(pre=arc+nnm)}
    - {name: norm_clipping, clients.lr: 0.1}
    - {name: signguard, clients.lr: 0.1}
    - caf
    - {name: krum, pre: [arc, nnm]}
    - {name: median, clients.lr: 0.1}
    - {name: trimmed_mean, clients.lr: 0.1, label: trimmed_mean}
    - krum
    - fedavg
  attackers.count: [0, 2, 4, 6, 8, 10]    # 0 to 5 of each round's 11
  seed: [1, 2, 3]
exclude:
  - {aggregator: krum, attackers.count: 10}    # it needs 2f + 3 clients
