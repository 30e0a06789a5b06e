# OV-COCO: Faster R-CNN with ResNet-50 C4, on 48 known classes. 17 are novel, and the other 15 are not used.
extends: ../paper.yaml
output: ~/bfdet-runs/ov_coco/base
data:
  images: coco/train2017
  annotations: coco/annotations/instances_train2017.json
  val_images: coco/val2017
  val_annotations: coco/annotations/instances_val2017.json
  novel: [airplane, bus, cat, dog, cow, elephant, umbrella, tie, snowboard, skateboard, cup, knife, cake, couch,
    keyboard, sink, scissors]
  ignored: [traffic light, fire hydrant, stop sign, parking meter, sports ball, baseball bat, baseball glove,
    tennis racket, wine glass, hot dog, potted plant, dining table, cell phone, teddy bear, hair drier]
detector:
  kind: faster_rcnn_c4
base:
  optimiser: sgd
  steps: 90000
  batch_size: 16
  rate_batch: 16
  rate: 0.02
  drops: [0.666667, 0.888889]
  max_gradient_norm: 35
train:
  optimiser: sgd
  rate: 0.002
  drops: [0.666667, 0.888889]  # After 6,000 and 8,000 steps.
  max_gradient_norm: 35
