"""Tell a network's task when the user names none."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from prunelab.core.errors import InputError
from prunelab.evaluation.causal_lm import CausalLM
from prunelab.evaluation.entities import TokenClassification
from prunelab.evaluation.masked_lm import MaskedLM
from prunelab.evaluation.supervised import Classification, Regression, find_labels
from prunelab.evaluation.task import Task
from prunelab.models.batches import first_tensor
from prunelab.models.sentences import has_pooler


def task_of_network(network: nn.Module, tokenizer: Any = None) -> Task | None:
    """A Hugging Face class says what it is for. Other networks have to wait for a batch."""
    if not isinstance(network, PreTrainedModel):
        return None
    name = type(network).__name__
    if name.endswith("ForMaskedLM"):
        return MaskedLM(tokenizer)
    if network.can_generate() and network.config.is_encoder_decoder:
        from prunelab.evaluation.seq2seq import Seq2Seq, Transcription  # their metrics take a while

        return (Transcription if network.main_input_name == "input_features" else Seq2Seq)(tokenizer)
    if network.can_generate():
        return CausalLM()
    if name.endswith("Classification"):
        classification = TokenClassification if name.endswith("TokenClassification") else Classification
        return Regression() if network.config.num_labels == 1 else classification()
    return None


def infer_task(network: nn.Module, tokenizer: Any, batch: Any) -> Task:
    task = task_of_network(network, tokenizer)
    if task is None and has_pooler(network):
        raise InputError("The network is a sentence-transformers model. Set data to SentenceData.")
    if task is None and isinstance(network, PreTrainedModel):
        raise InputError(
            f"There is no built-in task for {type(network).__name__}. Give it labelled data, to get a new head; or set "
            "model.task to a prunelab.Task; or only prune it, with trainer.max_steps=0 and evaluate.enabled=false."
        )
    return task or task_of_batch(batch)


def task_of_batch(batch: Any) -> Task:
    inputs, labels = first_tensor(batch), find_labels(batch)
    tokens = inputs.ndim == 2 and not inputs.is_floating_point()
    if tokens and (labels is None or (isinstance(batch, Mapping) and labels.shape == inputs.shape)):
        return CausalLM()
    if labels is None:
        raise InputError("The batches hold neither token ids nor labels, so the task is unclear. Set model.task.")
    return Regression() if labels.is_floating_point() else Classification()
