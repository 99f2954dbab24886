# The GPU path: needs an NVIDIA driver, and no CUDA toolkit. See docs/install.md.
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # CUDA. PyCUDA is prebuilt; nvcc is there for your own SourceModule code.
  - cuda-version=12.9
  - cuda-cupti
  - cuda-nvcc
  - cuda-nvrtc
  - pycuda
  # The package's dependencies, listed here so that pip replaces none of them.
  - ipykernel
  - ipywidgets>=8.1,<9
  - jupyterlab>=4.4,<5
  - matplotlib-base
  - numba
  - numpy>=2
  - pandas>=2.2
  - pillow
  - platformdirs
  - pooch
  - pyarrow
  - safetensors
  - scikit-learn
  - scipy
  - threadpoolctl
  - tqdm
  # Clusters.
  - dask-core
  - distributed
  - zarr
  # The tests.
  - nbval
  - pytest
  - pip:
      # conda-forge's CUDA 12 builds of these lag behind. The wheels hold no CUDA library.
      - cuda-bindings==12.9.*
      - cuda-pathfinder
      - -e .
