# Halve the blocks of a sentence-transformers model, and teach what is left to give the dense model's embeddings.
#   prunelab fit --config configs/embeddings.yaml --data.train=sentences.txt
model:
  network: sentence-transformers/all-MiniLM-L6-v2
  learning_rate: 3.0e-4
data:
  class_path: SentenceData
pruning:
  pattern: layers
  sparsity: 0.5
  dense_targets: true
  calibration_samples: 2048
trainer:
  max_epochs: 3
