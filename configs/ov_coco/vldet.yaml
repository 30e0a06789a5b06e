extends: base.yaml
output: ~/bfdet-runs/ov_coco/vldet
data:
  captions: coco/annotations/captions_train2017.json
detector:
  host: vldet
