# best.yaml, and then masks and weights are trained on the dense model's outputs. Lay it over any model, data and sparsity:
#   prunelab fit --config configs/quickstart.yaml --config configs/learned.yaml
# It needs no labels. More tokens give a better model, and take as much longer.
pruning:
  rotate: auto  # skipped, with a warning, if the model can't be rotated
  method: ADMM
  allocation: Sensitivity  # ignored, with a warning, under an N:M pattern
  dense_targets: true
  weigh_outputs: true
  reconstruction:
    passes: 2
  learn:
    tokens: 200000
