"""Every feature on every family, and every pair of features on some family, is right or is refused before any work."""

from itertools import combinations

import pytest

from tests.matrix.cells import FEATURES, FORMATS, MASKS, run_cell
from tests.matrix.families import FAMILIES
from tests.matrix.table import read_table

# Between them, these bring every two features together. The first list works, and the second is refused.
TOGETHER = [
    ("Llama", "neurons heads layers hidden rotate masks int4 offload packed gguf"),
    ("Llama", "neurons heads layers hidden rotate 2:4 LoRA offload packed gguf"),
    ("Qwen2-MoE", "neurons heads layers experts rotate 2:4 int4 offload packed"),
    ("Llama", "int4 LoRA"),
    ("ViT", "rotate onnx"),
    ("Qwen2-MoE", "experts masks LoRA"),
    ("BERT", "neurons layers masks int4 offload packed onnx"),
    ("BERT", "2:4 LoRA onnx"),
    # A kind of unit alone, with its refit, on the families that were once miswired.
    ("Qwen3.5", "heads hidden masks"),
    ("Gemma 2", "neurons heads masks gguf"),
    ("Mixtral", "experts heads offload"),
    ("Mixtral", "experts hidden neurons"),
    ("T5", "neurons LoRA packed"),
]
REFUSED = [
    ("Mixtral", "experts gguf"),
    ("Mixtral", "experts onnx"),
    ("BERT", "heads onnx"),
    ("BERT", "hidden onnx"),
    ("BERT", "gguf onnx"),
    ("Qwen2", "heads gguf"),
    ("Qwen2", "hidden masks gguf"),
    ("Gemma 2", "layers gguf"),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells():
    """A format's cell is a run with masks, so the formats that work share that run."""
    table = read_table()
    for family in FAMILIES:
        shared = [feature for feature in ("masks", *FORMATS) if feature in table[family]]
        if shared:
            yield family, " ".join(shared), True
        yield from ((family, feature, feature in table[family]) for feature in FEATURES if feature not in shared)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "features", "works"), list(cells()))
def test_a_feature_works_on_a_family_if_the_manual_says_so_and_is_otherwise_refused(family, features, works):
    assert run_cell(FAMILIES[family], features.split()) == works


@pytest.mark.slow
@pytest.mark.parametrize(("family", "features"), TOGETHER)
def test_features_work_together(family, features):
    assert run_cell(FAMILIES[family], features.split())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "features"), REFUSED)
def test_features_that_cannot_work_together_are_refused_before_any_work(family, features):
    assert not run_cell(FAMILIES[family], features.split())


def test_every_two_features_meet():
    met = {frozenset(pair) for _, features in TOGETHER + REFUSED for pair in combinations(features.split(), 2)}
    assert {frozenset(pair) for pair in combinations(FEATURES, 2)} - met == {frozenset(MASKS)}  # one pattern a run
