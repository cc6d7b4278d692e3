# Tuned on held-out base alphabets: see docs/results.md.
image:
  fit: ink+pad
split:
  rotations: true
pretrain:
  epochs: 3
imprint:
  views: turns
finetune:
  epochs: 12
  max_steps: 570
  lr: 0.04
  margin: 0.2
  restrain: true
study:
  budget:
    image.fit: pad
    pretrain.max_steps: 600
    finetune.max_steps: 100
    finetune.lr: 0.01
    finetune.margin: 0.1
