extends: detic_swin.yaml
output: ~/bfdet-runs/ov_lvis/detic_swin_long
stages: ../detic_swin/stages
train:
  workers: 8
  steps: 180000
  batch_size: 16
  rate_batch: 16
  group_size: 4
  rate: 1e-4
