# A table: ten clinics classify breast masses. It needs the extra `tables`, and no download.
# For a file of your own: dataset: {name: patients.csv, label: diagnosis, client: clinic}
dataset: breast_cancer
model: mlp
rounds: 30
clients: {total: 10, per_round: 10, batch_size: 16}
server: {root_size: 32, anchor_size: 32}
attackers: {fraction: 0.2}
matrix:
  aggregator: [fedavg, trimmed_mean, krum]
  attack: [none, {name: sign_flip, scale: 5}, {name: feature_trigger, target_label: 1}]
  seed: [1, 2, 3]
