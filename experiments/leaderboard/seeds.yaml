# Two more draws of the calibration windows, for the best three methods at 2:4 on SmolLM2-135M.
method: grid
parameters:
  pruning:
    values:
      - configs/best.yaml
      - {method: ALPS}
      - {method: ADMM}
  config:
    value:
      model: {network: HuggingFaceTB/SmolLM2-135M}
      pruning: {pattern: "2:4"}
      evaluate: {tasks: [arc_easy, piqa, lambada_openai], task_path: runs/leaderboard/tasks, task_samples: 150}
  seed_everything: {values: [1, 2]}
command: [prunelab, fit, --config, experiments/leaderboard/protocol.yaml, "${args}"]
