# environment.yml for NVIDIA GPUs. On a machine without one, such as an image builder, set CONDA_OVERRIDE_CUDA=12.9.
name: bfdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pytorch=2.12.*=cuda129*
  - torchvision=*=cuda129*
  - detectron2=0.6=cuda129*
  # PyPI's build loads the system's C++ library, which is too old for this torch.
  - pyarrow
  - pycocotools
  - py-opencv=*=headless*
  - seaweedfs
