# FGVCx Fungi 2018: see docs/data.md.
# These settings follow those of tiny-imagenet, and have not been tuned on this data.
image:
  size: 64
  color: true
  fit: crop
split:
  roles: random
pretrain:
  width: 32
  embedding_dim: 256
  epochs: 12
  choose_epoch: true
  augment: &photo_warp
    scale: 0.3
    shift: 0.12
    flip: true
imprint:
  views: mirror
finetune:
  augment: *photo_warp
study:
  budget:
    pretrain.max_steps: 3000
    finetune.max_steps: 100
