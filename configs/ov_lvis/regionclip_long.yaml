extends: regionclip.yaml
output: ~/bfdet-runs/ov_lvis/regionclip_long
stages: ../regionclip/stages
train:
  optimiser: sgd
  max_gradient_norm: 35
  workers: 8
  steps: 180000
  batch_size: 16
  rate_batch: 16
  rate: 0.002
  warm_up: 5000
  drops: [0.666667, 0.888889]
