# For a user's own drawings, symbols and handwriting. docs/results.md has the measurements.
image:
  fit: ink+pad
split:
  shots: all
pretrain:
  epochs: 100
  max_steps: 1800
  balance: true
  class_poses: all
imprint:
  views: turns
  balance: true
finetune:
  # Without base classes, fine-tuning is the network's only training.
  epochs: 60
  max_steps: 400
  lr: 0.08
  head_lr: 0.012
  touch_up_steps: 150
  touch_up_lr_factor: 0.25
  balance: true
  class_poses: all
