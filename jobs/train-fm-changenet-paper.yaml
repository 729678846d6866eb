# FM-ChangeNet as published (arXiv 2607.04750), for a GPU. See docs/fm-changenet.md.
#   raycd train jobs/train-fm-changenet-paper.yaml
model:
  name: fm-changenet
  preset: paper # a hierarchical ViT, no skips, AdamW at 1e-4 with a weight decay of 1e-4
data: LEVIR-CD # with train/, val/ and test/, each holding A/, B/ and label/
output: fm-changenet-paper
epochs: 120
batch: 16
window: 256
