# A new head on a frozen ResNet-18, under attack. It needs the extra `pretrained`, and downloads 47 MB.
# On an accelerator, leave out `image_size`, and compare `model.train=lora` or `model.train=all`.
dataset: fashion_mnist_small
model: {name: pretrained, source: timm/resnet18.a1_in1k, train: head, image_size: 64}
rounds: 20
matrix:
  aggregator: [fedavg, trimmed_mean, krum]
  attack: [none, {name: sign_flip, scale: 5}, badnets]
  seed: [1]
