extends: base.yaml
output: ~/bfdet-runs/ov_lvis/baron
detector:
  kind: mask_rcnn_fpn
  host: baron
base:
  optimiser: sgd
  max_gradient_norm: 35
  steps: 45000
  group_size: 4
  rate: 0.08
  warm_up: 1000
  drops: [0.666667, 0.888889]
  augment: flip
  image_size: 800
train:
  augment: flip
  image_size: 800
