# Everything in turn: remove units, recover by distillation, mask to 2:4, recover with LoRA, and round to 4 bits.
#   prunelab fit --config configs/compress.yaml --data.train=corpus.txt
model:
  network: HuggingFaceTB/SmolLM2-135M
data:
  class_path: TextData
  init_args:
    batch_size: 1
pruning:
  calibration_samples: 32
stages:
  - {class_path: Shrink, init_args: {parameters: 0.85, units: [neurons]}}
  - {class_path: Train, init_args: {max_steps: 24, distillation: true}}  # more steps recover more
  - {class_path: Prune, init_args: {method: SparseGPT, pattern: "2:4"}}
  - {class_path: Train, init_args: {max_steps: 24, finetune: LoRA, learning_rate: 1e-3}}
  - {class_path: Quantize, init_args: {format: int4}}
evaluate:
  max_samples: 8
export:
  formats: [safetensors, packed]
