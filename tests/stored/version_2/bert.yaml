checkpoint:
  every_n_train_steps: 2
data:
  class_path: TextClassificationData
  init_args:
    batch_size: 4
    train: rows.csv
evaluate:
  max_samples: 3
model:
  learning_rate: 0.01
  network: bert
pruning:
  sparsity: 0.5
schedule:
  end_step: 4
trainer:
  accelerator: cpu
  enable_progress_bar: false
  logger: false
  max_steps: 4
