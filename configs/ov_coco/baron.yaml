extends: base.yaml
output: ~/bfdet-runs/ov_coco/baron
data:
  captions: coco/annotations/captions_train2017.json
detector:
  host: baron
train:
  weak_ratio: 1
