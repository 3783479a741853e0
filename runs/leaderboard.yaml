# Rules against eight untargeted attacks.
dataset: {name: fashion_mnist_small, train_size: 3000}
model: mlp
rounds: 20
clients: {total: 15, per_round: 15, batch_size: 32}    # the fewest with which bulyan allows three attackers
attackers: {count: 3}
server: {root_size: 128, anchor_size: 256}
eval: {every: 20}
matrix:
  aggregator:
    - oracle
    - fedavg
    - median
    - trimmed_mean
    - meamed
    - krum
    - multi_krum
    - bulyan
    - monna
    - geometric_median
    - {name: centered_clipping, tau: 0.5}      # about an honest update's length here; the defaults clip nothing
    - {name: norm_clipping, max_norm: 0.5}
    - mda
    - smea
    - caf
    - dnc
    - signguard
    - foolsgold
    - flame
    - rlr
    - fltrust
    - fedpareto
    - fedpareto_verified
    - attention
  attack: [none, {name: sign_flip, scale: 3}, gaussian, ipm, alie, min_max, fang_krum, fang_trimmed_mean, adaptive]
  seed: [1, 2, 3]
