# The setting of Wan and Chen (arXiv 2102.05257) on a subset of MNIST, with the default anchor set.
# docs/attention.md has its results.
dataset: {name: mnist, train_size: 4000, test_size: 2000}
model: lenet
rounds: 20
partition: {name: dirichlet, alpha: 0.9}
clients: {total: 10, per_round: 10, batch_size: 32, lr: 0.1, momentum: 0.5}
server: {root_size: 0}
eval: {every: 20}
matrix:
  aggregator:
    # Each of these meets only the family that it was fitted without.
    - name: attention
      label: no backdoors
      fit: &no_backdoors
        attacks:
          - omniscient
          - &noise {name: gaussian, std: 0.02}
          - ipm
          - alie
          - &flip_all {name: label_flip, label: every label flipped}
          - &flip {name: label_flip, mode: directed}
    - {name: attention, label: no reversals, fit: {attacks: [*noise, alie, *flip_all, *flip, badnets]}}
    - {name: attention, label: no noise, fit: {attacks: [omniscient, ipm, alie, *flip_all, *flip, badnets]}}
    - {name: attention, label: no crafted, fit: {attacks: [omniscient, *noise, *flip_all, *flip, badnets]}}
    - {name: attention, label: no label flips, fit: {attacks: [omniscient, *noise, ipm, alie, badnets]}}
    - fedavg
    - median
    - {name: attention, label: attention}
    - {name: attention, label: untrained, fit: {steps: 0}}
    - {name: attention, label: no backdoors or exposure, fit: {<<: *no_backdoors, exposure: 0}}
    - attention_paper
  attack: [none, omniscient, ipm, gaussian, alie, min_max, *flip, badnets, dba, blended]
  attackers.fraction: [0.1, 0.2, 0.3, 0.4]
  seed: [7, 8, 9]    # which played no part in the design of attention
exclude:
  - {attack: none, attackers.fraction: [0.2, 0.3, 0.4]}
  - {attack: [omniscient, ipm, gaussian, alie, min_max, label_flip, dba, blended], attackers.fraction: [0.1, 0.3]}
  - {aggregator: no backdoors, attack: [none, omniscient, ipm, gaussian, alie, min_max, label_flip]}
  - {aggregator: no reversals, attack: [none, gaussian, alie, min_max, label_flip, badnets, dba, blended]}
  - {aggregator: no noise, attack: [none, omniscient, ipm, alie, min_max, label_flip, badnets, dba, blended]}
  - {aggregator: no crafted, attack: [none, omniscient, ipm, gaussian, label_flip, badnets, dba, blended]}
  - {aggregator: no label flips, attack: [none, omniscient, ipm, gaussian, alie, min_max, badnets, dba, blended]}
  - aggregator: [median, {name: attention, label: attention}, untrained, no backdoors or exposure, attention_paper]
    attack: [ipm, gaussian, alie, min_max, label_flip, dba, blended]
  - {aggregator: no backdoors or exposure, attack: [none, omniscient]}
