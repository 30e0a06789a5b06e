extends: regionclip.yaml
output: ~/bfdet-runs/ov_coco/regionclip_long
stages: ../regionclip/stages
train:
  workers: 8
  steps: 90000
  batch_size: 16
  rate_batch: 16
  warm_up: 5000
