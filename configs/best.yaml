# The best one-shot pruning that prunelab has. Lay it over any model, data and sparsity:
#   prunelab fit --config configs/quickstart.yaml --config configs/best.yaml
# It uses the calibration inputs and the dense model's outputs, and no labels.
pruning:
  rotate: auto  # skipped, with a warning, if the model can't be rotated
  method: ADMM
  allocation: Sensitivity  # ignored, with a warning, under an N:M pattern
  dense_targets: true
  weigh_outputs: true
  reconstruction:
    passes: 2
