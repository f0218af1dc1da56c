"""Those of a run's figures that may go on its model card."""

from prunelab.export.card import CardFigures
from prunelab.runs.result import DATASETS, TASKS, RunResult, figure_text, metric_title


def card_figures(result: RunResult) -> CardFigures:
    """The user's further test sets and own tasks are left out, since even their names may be confidential."""
    if result.is_private:
        spent = result.privacy and f", at epsilon {result.privacy['epsilon']:.3g} and delta {result.privacy['delta']:g}"
        return CardFigures(method=f"It was trained with differential privacy{spent or ''}, so no scores are given.")
    if "final" not in result.metrics:
        return CardFigures()
    unpublished = (DATASETS, TASKS) if result.identity.get("evaluate.task_path") else (DATASETS,)
    models = {"Dense model": result.metrics.get("dense", {}), "This model": result.metrics["final"]}
    rows = [["Metric", *models]]
    for metric in (metric for metric in result.headline if not metric.startswith(unpublished)):
        digits = 2 if metric.endswith("perplexity") else 4
        cells = [figure_text(figures, metric, digits) if metric in figures else "" for figures in models.values()]
        rows.append([metric_title(metric), *cells])
    final, window = result.metrics["final"], result.protocol.get("window")
    amount = f"{final['count']:,} {'tokens' if 'perplexity' in final else 'examples'}"
    method = f"The safetensors weights were scored on {amount} of held-out data"
    method += f", in windows of {window:,} tokens." if window and "tokens" in result.protocol else "."
    earlier = (result.earlier_stages or []) if (result.origin or {}).get("inherited") else []
    if result.steps or any(stage.get("steps") for stage in earlier):
        method += " This model has had fine-tuning that the dense one may not have had."
    return CardFigures(rows, method)
