# A flow refiner from your own imagery, with no labels. See docs/refiner.md.
#   raycd train jobs/train-refiner.yaml
#   raycd run scenes/ -o change.zarr --align '{name: match, refiner: jobs/my-refiner}'
model: refiner # or {name: refiner, preset: paper}, the published U-Net, for a GPU
data: scenes # whatever a job reads, or a folder of pairs
output: my-refiner
max_minutes: 10
