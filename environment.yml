# The programs that PyPI does not have. `make test` creates this environment, then installs the package into it with pip.
name: bfdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pytorch=2.10.*=cpu_mkl*
  - torchvision=0.25.*=cpu*
  - detectron2=0.6=cpu*
  # PyPI's build loads the system's C++ library, which is too old for this torch.
  - pyarrow
  - pycocotools
  - py-opencv=*=headless*
  - seaweedfs
