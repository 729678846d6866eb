# ChangeFlow as published (arXiv 2605.15375), for a GPU. See docs/changeflow.md.
#   raycd train jobs/train-changeflow-paper.yaml
model:
  name: changeflow
  preset: paper # the SD-XL VAE, Muon at 1e-4 and 5e-5, 10 steps, 5 samples
  # The paper's encoder is vit_large_patch16_dinov3.lvd1689m, which has a licence of its own.
  encoder: vit_large_patch14_dinov2.lvd142m
data: LEVIR-CD # with train/, val/ and test/, each holding A/, B/ and label/
output: changeflow-paper
epochs: 300
batch: 32
window: 256
