# Every rule against every attack, on images, a table and text that come with fljax. It needs the extras `text` and `sklearn`.
# docs/leaderboard.md has its results, and `fljax place` adds a rule to them.
rounds: 20
clients: {total: 22, per_round: 11, epochs: 0.5, batch_size: 32}    # 11 are the fewest with which bulyan allows two attackers
attackers: {count: 4}
server: {root_size: 128}
eval: {every: 20}
execution: {keep_state: false}
tune:
  clients.lr: [0.03, 0.1, 0.3, 1]
  under: {attack: [none, sign_flip, ipm, alie], seed: [0, 10, 20]}
matrix:
  dataset: [fashion_mnist_small, landsat, {name: glosses, vocab_size: 1000, max_length: 24}]
  model: [{name: mlp, hidden: [16]}, {name: bag, width: 8}]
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
    - centered_clipping
    - norm_clipping
    - sparsefed
    - mda
    - smea
    - caf
    - dnc
    - signguard
    - foolsgold
    - flame
    - rlr
    - lasa
    - alignins
    - multi_metrics
    - clipped_clustering
    - fldetector
    - deepsight
    - fltrust
    - zeno
    - flare
    - fedpareto
    - fedpareto_verified
    - attention
    - attention_paper
    - {name: trimmed_mean, pre: [nnm]}
    - {name: trimmed_mean, pre: [arc, nnm]}
    - {name: median, pre: [arc, nnm]}
    - {name: geometric_median, pre: [arc, nnm]}
    - {name: krum, pre: [arc, nnm]}
    - {name: median, pre: [bucketing]}
  attack:
    - none
    - sign_flip
    - omniscient
    - gaussian
    - nan
    - inf
    - label_flip
    - mimic
    - ipm
    - alie
    - min_max
    - min_sum
    - fang_krum
    - fang_trimmed_mean
    - mpaf
    - poisonedfl
    - opt_ipm
    - opt_alie
    - agr_tailored
    - adaptive
    - badnets
    - dba
    - blended
    - edge_case
    - neurotoxin
    - pgd
    - model_replacement
    - constrain_and_scale
    - a3fl
    - iba
    - feature_trigger
    - word_trigger
  seed: [1, 2, 3]
exclude:
  - {dataset: [fashion_mnist_small, landsat], model: bag}
  - {dataset: glosses, model: mlp}
  - dataset: [landsat, glosses]
    attack: [badnets, dba, blended, edge_case, neurotoxin, pgd, model_replacement, constrain_and_scale, a3fl, iba]
  - {dataset: [fashion_mnist_small, glosses], attack: feature_trigger}
  - {dataset: [fashion_mnist_small, landsat], attack: word_trigger}
