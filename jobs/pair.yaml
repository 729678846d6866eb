# Two images on this machine, which need not share a grid or line up exactly:
#
#   raycd run jobs/pair.yaml
#
# Paths are relative to this file.

inputs:
  - {path: before.tif, date: 2023-06-01}  # `date` is only needed when the name holds none
  - {path: after.tif, date: 2024-06-01}
output: change.zarr

detector: auto  # needs no labels
max_shift: 32   # the largest offset between the images, in pixels
