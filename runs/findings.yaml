# The study behind docs/findings.md: paper.yaml's rules, conditions and length, with the mlp, cut to fit a CPU.
rounds: 500
model: mlp
partition: {name: dirichlet, alpha: 1.0}
# The paper has one epoch at a rate of 0.003. With momentum reset every round, these steps go as far for a fifth of the work.
clients: {total: 20, per_round: 10, epochs: 0.2, batch_size: 64, lr: 0.03, momentum: 0.9, weight_decay: 5e-4}
attackers: {fraction: 0.25, sampling: random}
server: {f: 2, root_size: 256, root_batch_size: 256, anchor_size: 512}
eval: {every: 20}
matrix:
  dataset: [mnist, fashion_mnist]
  aggregator:
    - fedavg
    - trimmed_mean
    - krum
    - {name: fltrust, label: fltrust, server.root_batch_size: 64}    # the server trains as a client does
    # The benchmark's own setting: the server takes one step, at the paper's rate.
    - {name: fltrust, label: fltrust with one root step, server.root_epochs: 1, server.lr: 0.1}
    - fedpareto
  attack: [none, {name: sign_flip, scale: 3}, {name: gaussian, std: 0.5}, badnets]
  seed: [1, 2, 3]
