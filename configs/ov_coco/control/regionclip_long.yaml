extends: ../regionclip_long.yaml
output: ~/bfdet-runs/ov_coco/regionclip_long_control
train.bfdet_weight: 0
