# Tiny ImageNet, or ImageNet directories named by WordNet id: see docs/data.md.
# Tuned on the val classes, with 75 images per class. More images can train a larger network.
image:
  size: 32
  color: true
  fit: crop
split:
  roles: wordnet
pretrain:
  epochs: 12
  choose_epoch: true
  augment: &photo_warp
    scale: 0.3
    shift: 0.12
    flip: true
imprint:
  views: mirror
finetune:
  tune: weights
  augment: *photo_warp
study:
  budget:
    pretrain.max_steps: 400
    finetune.max_steps: 20
