# Prune half of distilgpt2's block weights, then fine-tune it briefly. Needs no login and no data set.
#   prunelab fit --config configs/quickstart.yaml
model:
  network: distilbert/distilgpt2
  learning_rate: 1e-4
data:
  class_path: PythonDocs  # the text behind Python's help(); TextData reads your own files
  init_args:
    sequence_length: 128
    batch_size: 4
pruning:
  method: SparseGPT
  sparsity: 0.5
  calibration_samples: 32
evaluate:
  max_samples: 12  # windows; leave out to score whole splits
trainer:
  max_steps: 12
  limit_val_batches: 0  # so few steps need no validation along the way; the final model is still validated
