# Seconds of training, for benchmarks/race.py: see docs/results.md.
image:
  fit: ink
split:
  rotations: true
pretrain:
  max_steps: 300
  lr: 0.11
  head_lr: 0.05
imprint:
  views: turns
finetune:
  epochs: 0
