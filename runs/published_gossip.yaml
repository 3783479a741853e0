# The non-iid dumbbell of He, Karimireddy and Jaggi (2022). docs/reproduced.md has their figures beside fljax's.
# Their momentum sums gradients at the rate 0.01. This one averages them, so its rate is ten times that.
plugins: [plugins/dumbbell_setting.py]
dataset: {name: mnist, train_size: 19200}    # each of their nodes repeats its first 30 batches
model: dumbbell_cnn
rounds: 900    # their table counts from the first evaluation, and so calls this step 870
topology: dumbbell
partition: two_halves
clients: {total: 20, batch_size: 32, holdout: 0, lr: 0.1, momentum: 0, weight_decay: 0, algorithm: client_momentum}
attackers: {count: 0}
server: {root_size: 0, anchor_size: 0}
eval: {every: 900}
matrix:
  aggregator:
    - fedavg
    - {name: centered_clipping, tau: 1}
    - {name: geometric_median, nu: 0.1, iterations: 8}
    - {name: trimmed_mean, f: 1}
