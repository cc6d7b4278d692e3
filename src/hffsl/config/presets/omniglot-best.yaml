# A wider network, with about 40 minutes of training on one core: see docs/results.md.
image:
  size: 40
  fit: ink+pad
split:
  rotations: true
pretrain:
  epochs: 10
  lr: 0.06
  class_poses: mirror
  augment: &strokes
    elastic: 0.025
  width: 32
  embedding_dim: 256
imprint:
  views: turns
  hubs: 0.4
finetune:
  epochs: 12
  augment: *strokes
  restrain: true
