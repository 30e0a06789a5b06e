extends: baron.yaml
output: ~/bfdet-runs/ov_lvis/baron_long
stages: ../baron/stages
train:
  optimiser: sgd
  max_gradient_norm: 35
  workers: 8
  steps: 45000
  batch_size: 64
  rate_batch: 64
  group_size: 4
  rate: 0.08
  drops: [0.666667, 0.888889]
