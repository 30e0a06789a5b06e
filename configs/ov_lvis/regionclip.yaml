extends: base.yaml
output: ~/bfdet-runs/ov_lvis/regionclip
detector:
  kind: clip_c4
  host: regionclip
base:
  optimiser: sgd
  max_gradient_norm: 35
  steps: 180000
  batch_size: 16
  rate_batch: 16
  group_size: 2
  rate: 0.002
  warm_up: 5000
  drops: [0.666667, 0.888889]
  augment: flip
  image_size: 800
train:
  augment: flip
  image_size: 800
