# Can any rule or chain stop a backdoor that adapts? docs/backdoors.md has the results.
dataset: fashion_mnist_small
model: {name: mlp, hidden: [16]}    # the leaderboard's task for images
rounds: 60
clients: {total: 22, per_round: 11, epochs: 0.5, batch_size: 32, lr: 0.1}
attackers: {count: 4}
server: {root_size: 128}
eval: {every: 60}
matrix:
  aggregator:
    - attention
    - name: attention
      label: attention, fitted on evade
      fit:
        attacks:
          - omniscient
          - {name: gaussian, std: 0.02}
          - ipm
          - alie
          - {name: label_flip, label: every label flipped}
          - {name: label_flip, mode: directed}
          - badnets
          - evade
    - {name: attention, pre: [static_clipping]}
    - meamed
    - {name: meamed, pre: [static_clipping]}
    - {name: norm_clipping, noise_std: 0.005}
    - {name: norm_clipping, noise_std: 0.025}
    - {name: rlr, pre: [static_clipping]}
    - {name: rlr, pre: [static_clipping], threshold: 5}
    - flame
    - mars
    - scope
  attack:
    - none
    - badnets
    - pgd
    - three_dfed
    - chameleon
    - {name: evade, label: evade}
    - {name: evade, knows: own, label: own updates only}
  seed: [1, 2, 3]
