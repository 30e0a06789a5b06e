extends: base.yaml
output: ~/bfdet-runs/ov_lvis/vild
detector:
  kind: mask_rcnn_fpn
  host: vild
base:
  optimiser: sgd
  max_gradient_norm: 35
  rate: 0.08
  warm_up: 1000
  drops: [0.666667, 0.888889]
  image_size: 1024
train:
  image_size: 1024
