# Every rule against the worst attacks, on images, a table and text that come with fljax. It needs the extras `text` and `sklearn`.
# docs/leaderboard.md has its results, and `fljax place` adds a rule to them.
rounds: 100
clients: {total: 22, per_round: 11, epochs: 0.5, batch_size: 32}    # 11 are the fewest with which bulyan allows two attackers
attackers: {count: 4}
server: {root_size: 128}
eval: {every: 100}
execution: {keep_state: false}
tune:
  clients.lr: [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]
  under: {attack: [sign_flip, adaptive], seed: [0, 10, 20]}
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
    - majority_vote
    - lasa
    - alignins
    - multi_metrics
    - clipped_clustering
    - fldetector
    - deepsight
    - mars
    - scope
    - fltrust
    - zeno
    - flare
    - fedpareto
    - fedpareto_verified
    - attention
    - attention_paper
    - {name: trimmed_mean, pre: [arc, nnm]}
    - {name: krum, pre: [arc, nnm]}
    - {name: median, pre: [bucketing]}
  attack:
    - none
    - ipm
    - fang_krum
    - mpaf
    - poisonedfl
    - adaptive
    - badnets
    - feature_trigger
    - word_trigger
    - {name: badnets, then: evade, label: badnets + evade}
    - {name: feature_trigger, then: evade, label: feature_trigger + evade}
    - {name: word_trigger, then: evade, label: word_trigger + evade}
  seed: [1, 2, 3]
exclude:
  - {dataset: [fashion_mnist_small, landsat], model: bag}
  - {dataset: glosses, model: mlp}
  - {dataset: [landsat, glosses], attack: badnets}
  - {dataset: [fashion_mnist_small, glosses], attack: feature_trigger}
  - {dataset: [fashion_mnist_small, landsat], attack: word_trigger}
  # Trials under adaptive are slow, and landsat needs them: its best rates under sign_flip are nearly unstable.
  - {dataset: landsat, attack: sign_flip}
  - {dataset: [fashion_mnist_small, glosses], attack: adaptive, seed: [0, 10, 20]}
