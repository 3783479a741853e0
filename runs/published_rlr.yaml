# The Fashion-MNIST experiment of Ozdayi, Kantarcioglu and Gel (AAAI 2021). docs/reproduced.md has their figures beside fljax's.
plugins: [plugins/papers_models.py, plugins/plus_trigger.py]
dataset: fashion_mnist
model: {name: dropout_cnn, dropout: 0.5}
rounds: 20
partition: iid
clients: {total: 10, per_round: 10, epochs: 2, batch_size: 256, holdout: 0, lr: 0.1, momentum: 0.9, weight_decay: 0}
attackers: {count: 1}
attack: plus
server: {root_size: 0, anchor_size: 0}
eval: {every: 1}
matrix:
  aggregator: [fedavg, {name: rlr, threshold: 4}]
