# Eight runs on distilgpt2. run.py adds the two files of text.
method: grid
parameters:
  pruning.method: {values: [SparseGPT, ADMM, Wanda, RIA]}
  pruning.sparsity: {values: [0.5, 0.7]}
command:
  - prunelab
  - fit
  - --config=experiments/quality/protocol.yaml
  - --model.network=distilbert/distilgpt2
  - --pruning.calibration_samples=16
  - --evaluate.max_samples=8
  - --evaluate.continuations=0
  - --export.formats=[]
  - --trainer.logger=false
  - ${args}
