# For a user's own photos. docs/results.md has the measurements.
image:
  size: 224
  color: true
  fit: stretch
split:
  shots: all
pretrain:
  backbone: timm/vit_base_patch14_dinov2.lvd142m + timm/convnext_tiny.fb_in22k
  pretrained: true
  pooling: center
  embedding_dim: null
  # The remaining keys apply only if there are base classes.
  epochs: 3
  max_steps: 300
  batch_size: 32
  optimizer: adamw
  lr: 0.0001
  head_lr: 0.001
  margin: 0.2
  frozen: 0.75
  balance: true
imprint:
  whiten: true
  balance: true
finetune:
  tune: weights
  epochs: 100
  max_steps: 60
  optimizer: adamw
  # lr and frozen apply only with tune: network.
  lr: 0.0001
  frozen: 0.75
  head_lr: 0.001
  margin: 0.6
  balance: true
