seed_everything: 0
output_dir: killed-admm
model:
  network: llama
  task: null
  dtype: null
  revision: null
  tokenizer: null
  offload: auto
  finetune:
    class_path: prunelab.Full
  learning_rate: 0.01
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
  lr_schedule:
    class_path: prunelab.LinearDecay
    init_args:
      warmup_steps: null
      warmup_ratio: null
      floor: 0.0
  distillation: null
  privacy: null
  gradient_checkpointing: false
  labels: null
  trust_remote_code: false
data:
  class_path: prunelab.TextData
  init_args:
    train: text
    validation: null
    test: null
    calibration: null
    batch_size: 4
    subset: null
    replay: null
    replay_share: null
    num_workers: 0
    calibration_sampling: spaced
    sequence_length: 16
    text_column: text
    bos: auto
    drop_last_window: false
pruning:
  method:
    class_path: prunelab.ADMM
    init_args:
      iterations: 30
      damping: 0.1
  sparsity: 0.5
  pattern: unstructured
  allocation:
    class_path: prunelab.Uniform
  include: null
  exclude: null
  calibration_samples: 8
  calibration_precision: fp32
  dense_targets: false
  weigh_outputs: false
  reconstruction: null
  refit: null
  learn: null
  quantize: null
  policy: null
shrink: null
schedule: null
lottery: null
regrowth: null
budget: null
compression: null
evaluate:
  enabled: true
  max_samples: null
  stride: null
  kl_divergence: false
  tasks: null
  task_path: null
  task_samples: null
  continuations: 3
checkpoint:
  dirpath: null
  filename: null
  monitor: null
  verbose: false
  save_last: null
  save_top_k: 2
  save_on_exception: false
  save_weights_only: false
  mode: min
  auto_insert_metric_name: true
  every_n_train_steps: 2
  train_time_interval: null
  every_n_epochs: null
  save_on_train_epoch_end: null
  enable_version_counter: true
export:
  formats:
  - safetensors
  dtype: null
  gguf_type: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 0
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
