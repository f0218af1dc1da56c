# Every method that masks a trained model in one shot, on two models at three sparsities.
method: grid
parameters:
  pruning:
    values:
      - {method: Magnitude}
      - {method: Wanda}
      - {method: SparseGPT}
      - configs/best.yaml
      - {method: ALPS}
      - {method: Thanos}
      - {method: ADMM}
      - {method: WandaPlusPlus}
      - {method: RIA}
      - {method: DSnoT}
      - {method: PrunerZero}
      - {method: SNIP}
      - {method: SynFlow}
      - {method: Random}
  config:
    values:
      - {model: &smollm2 {network: HuggingFaceTB/SmolLM2-135M}, pruning: {sparsity: 0.5}}
      - {model: *smollm2, pruning: {sparsity: 0.7}}
      - model: *smollm2
        pruning: {pattern: "2:4"}
        evaluate: {tasks: [arc_easy, piqa, lambada_openai], task_path: runs/leaderboard/tasks, task_samples: 150}
      - {model: &pythia {network: EleutherAI/pythia-160m}, pruning: {sparsity: 0.5}}
      - {model: *pythia, pruning: {sparsity: 0.7}}
      - {model: *pythia, pruning: {pattern: "2:4"}}
command: [prunelab, fit, --config, experiments/leaderboard/protocol.yaml, "${args}"]
