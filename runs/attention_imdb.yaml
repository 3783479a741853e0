# Wan and Chen's text task, with a bag of words in place of their GRU (model=gru). It needs the extra `text`, and
# downloads 84 MB. docs/attention.md has results on a sample of it.
dataset: {name: imdb, train_size: 4000, test_size: 1000, vocab_size: 3000}
model: {name: bag, width: 8}
rounds: 20
partition: {name: dirichlet, alpha: 0.9}
clients: {total: 10, per_round: 10, batch_size: 32, lr: 0.1, momentum: 0.5}
server: {root_size: 0}
eval: {every: 20}
matrix:
  aggregator:
    - fedavg
    - median
    - attention
    - name: attention
      label: no backdoors
      fit: {attacks: [omniscient, {name: gaussian, std: 0.02}, ipm, alie, {name: label_flip, label: every label flipped}, {name: label_flip, mode: directed}]}
  attack: [none, omniscient, label_flip, word_trigger]
  attackers.fraction: [0.2, 0.4]
  seed: [7, 8, 9]
exclude:
  - {attack: none, attackers.fraction: 0.4}
  - {aggregator: no backdoors, attack: [none, omniscient, label_flip]}
