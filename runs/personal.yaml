# Whether personal models withstand label flipping where clients hold few classes. docs/guides/personal.md has the results.
dataset: fashion_mnist_small
model: {name: mlp, hidden: [32]}
rounds: 40
partition: {name: dirichlet, alpha: 0.1}
clients: {lr: 0.02}
eval: {every: 40, personal: true}
matrix:
  aggregator:
    - fedavg
    - trimmed_mean
    - {name: fedavg, clients.algorithm: ditto, label: Ditto}
  attack: [none, label_flip]
  seed: [1, 2, 3]
