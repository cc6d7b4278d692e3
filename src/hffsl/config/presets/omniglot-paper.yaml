# The paper's network and its three steps, without hffsl's additions: see docs/studies.md.
image:
  size: 64
split:
  rotations: true
pretrain:
  backbone: timm/resnet50.a1_in1k
  pretrained: true
  embedding_dim: 256
  scale: 10
  margin: 0
  epochs: 10
  batch_size: 128
  optimizer: adamw
  lr: 0.001
  head_lr: 0.01
imprint:
  base_weights: learned
finetune:
  margin: 0.6
  replay: 0
  reimprint: false
  batch_size: 128
  optimizer: adamw
  lr: 0.0001
  head_lr: 0.001
