extends: base.yaml
output: ~/bfdet-runs/ov_coco/detic
data:
  captions: coco/annotations/captions_train2017.json
detector:
  host: detic
