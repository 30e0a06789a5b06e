# coco-mini: 921 training and 300 validation photos from COCO 2017, with OV-COCO's 17 novel classes held out.
output: runs/coco_mini
data:
  images: ../shared/data/coco-mini/images
  annotations: ../shared/data/coco-mini/train_known.json
  val_annotations: ../shared/data/coco-mini/val.json
  novel: [airplane, bus, cat, dog, cow, elephant, umbrella, tie, snowboard, skateboard, cup, knife, cake, couch,
    keyboard, sink, scissors]
train:
  workers: 2
