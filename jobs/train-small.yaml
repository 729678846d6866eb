# A model of your own labels, in twenty minutes on a laptop. See docs/training.md.
#   raycd train jobs/train-small.yaml
#   raycd run scenes/ -o change.zarr --detector jobs/my-model
model: fm-changenet # or changeflow
data: labelled # holds A/, B/ and label/
output: my-model
max_minutes: 20
