# The grid of paper.yaml as it should be run: five seeds, never more attackers in a round than the rules assume,
# batch-norm statistics out of the attackers' reach, and a root update trained like a client's.
# Only the length of training and the rate that goes with it are the paper's; the rest are fljax's defaults.
rounds: 500
clients: {lr: 0.003}
attackers: {fraction: 0.25, sampling: fixed}
server: {buffers: separate}
matrix:
  dataset: [mnist, fashion_mnist, cifar10, cifar100, svhn]
  model: [cnn2, cnn4, resnet18, mobilenet_v2, densenet121]
  aggregator: [fedavg, trimmed_mean, krum, fltrust, fedpareto]
  attack: [none, sign_flip, gaussian, badnets]
  seed: [1, 2, 3, 4, 5]
