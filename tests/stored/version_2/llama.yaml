checkpoint:
  every_n_train_steps: 2
data:
  class_path: TextData
  init_args:
    batch_size: 4
    sequence_length: 16
    train: text
model:
  learning_rate: 0.01
  network: llama
pruning:
  calibration_samples: 8
  sparsity: 0.5
trainer:
  accelerator: cpu
  enable_progress_bar: false
  logger: false
  max_steps: 4
