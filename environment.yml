# `conda env create -f environment.yml` builds this, and so does ./run.
name: vklab
channels:
  - conda-forge
dependencies:
  - python >=3.12,<3.14
  - numpy >=2
  - pandas >=2.2
  - jupyterlab >=4
  - ipywidgets >=8
  - altair >=6
  - anywidget
  - vl-convert-python >=1.9,<2.0a0
  - shaderc
  - libvulkan-loader >=1.4.357 # older loaders do not find this environment's lavapipe
  - mesa-lavapipe # on Apple silicon, ./run adds the GPU's driver: mesa-kosmickrisp
  - vulkan-validation-layers
  - llama.cpp # the peer: its "cpu" build ships the Vulkan backend, except on macOS
  - cxx-compiler # for the capture layer, and for a checkout's list of shaders
  - git
  - pip
  - pip: # vklab itself, and what conda-forge lacks
      - --editable .
