command:
- prunelab
- fit
- --config=llama.yaml
- --trainer.max_steps=0
- ${args}
method: grid
metric:
  name: validation/loss
parameters:
  pruning.sparsity:
    values:
    - 0.25
    - 0.5
