extends: detic.yaml
output: ~/bfdet-runs/ov_coco/detic_long
stages: ../detic/stages
train:
  workers: 8
  steps: 90000
  rate: 0.01  # The host's 0.02 is for the mean of the two kinds of batch, and a step here adds them.
