# findings.yaml's two rules that assume at most f attackers, with exactly that many in every round.
# docs/findings.md has its results.
rounds: 500
model: mlp
partition: {name: dirichlet, alpha: 1.0}
clients: {total: 20, per_round: 10, epochs: 0.2, batch_size: 64, lr: 0.03, momentum: 0.9, weight_decay: 5e-4}
attackers: {fraction: 0.25, sampling: fixed}
server: {f: 2, root_size: 256, root_batch_size: 256, anchor_size: 512}
eval: {every: 20}
matrix:
  dataset: [mnist, fashion_mnist]
  aggregator: [trimmed_mean, krum]
  attack: [{name: sign_flip, scale: 3}, {name: gaussian, std: 0.5}, badnets]
  seed: [1, 2, 3]
