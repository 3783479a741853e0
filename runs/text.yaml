# Text: the sentiment of film reviews, under a backdoor phrase. It needs the extra `text`, and downloads 84 MB.
# For a file of your own: dataset: {name: reviews.csv, text: review, label: sentiment}
dataset: imdb
model: bag
rounds: 30
matrix:
  aggregator: [fedavg, trimmed_mean, krum]
  attack: [none, {name: sign_flip, scale: 5}, word_trigger]
  seed: [1, 2, 3]
