# Your own model on a cluster, from a Zarr stack in a bucket to a cube in a bucket:
#
#   ray job submit --working-dir jobs -- raycd run custom-model.yaml
#
# --working-dir sends this folder, and so the model's code, to every node.

inputs: s3://my-bucket/stack.zarr
output: s3://my-bucket/change.zarr

# For a store other than AWS. Credentials come from each node's own environment.
# input_storage: {endpoint: "https://s3.example.org"}
# output_storage: {endpoint: "https://s3.example.org"}

bands: [red, green, blue]  # the model gets them in this order

detector:
  name: models/ratio.py:LogRatio  # a class or a function; a trained model loads its weights there
  args: {factor: 1.5}
model_output: logits
window: 256  # pixels a side that the model sees
overlap: 32

align: none  # the stack is co-registered already
