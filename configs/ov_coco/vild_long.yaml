extends: vild.yaml
output: ~/bfdet-runs/ov_coco/vild_long
stages: ../vild/stages
train:
  workers: 32
  steps: 180000
  batch_size: 256
  rate_batch: 256
  group_size: 8
  rate: 0.32
  drops: [0.9, 0.95, 0.975]
  weight_decay: 4e-5
  augment: large_jitter
  image_size: 1024
