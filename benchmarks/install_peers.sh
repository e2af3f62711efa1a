#!/usr/bin/env bash
# Installs the peers in environments of their own (about 10 GB), apart from the tests' one.
# FFCV compiles against Debian's libopencv-dev, libturbojpeg0-dev and pkg-config: install those first.
set -euo pipefail
folder=${1:-"$(dirname "$0")/../.peers"}

install() {
  python3 -m venv "$folder/$1"
  "$folder/$1/bin/pip" install --quiet "${@:2}"
}

install dali nvidia-dali-cuda120 numpy pillow
install tfdata tensorflow-cpu pillow
install mindspore mindspore
install wds webdataset
install paddle paddlepaddle setuptools
install torch torch==2.14.1 torchvision==0.29.1 spdl datasets numba opencv-python-headless setuptools wheel
install torch ffcv
