extends: base.yaml
output: ~/bfdet-runs/ov_coco/vild
detector:
  kind: mask_rcnn_fpn
  host: vild
