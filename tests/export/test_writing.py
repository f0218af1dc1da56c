import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from prunelab import InputError, load, prune
from prunelab.core.errors import ExportError
from prunelab.core.files import atomic
from prunelab.export.writing import Provenance, verify_export, write_export
from tests.support import mlp, same_weights, snapshot, tiny_lm, token_batches


@pytest.fixture
def exported(tmp_path):
    network = tiny_lm("llama")
    prune(network, sparsity=0.5)
    write_export(tmp_path / "model", network, torch.float32, None, Provenance(), token_batches()[0])
    return tmp_path / "model", network


def test_an_export_loads_with_the_same_weights(exported):
    folder, network = exported
    assert same_weights(snapshot(load(folder)), snapshot(network))


@pytest.mark.parametrize(("spoil", "message"), [(lambda w: w + 1, "other zeros"), (lambda w: w * 2, "has another")])
def test_verification_notices_other_weights(exported, spoil, message):
    folder, network = exported
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    name = "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: spoil(weights[name])}, folder / "model.safetensors")
    with pytest.raises(ExportError, match=message):
        verify_export(folder, network, None, rebuild=True)


def test_verification_notices_other_outputs(exported):
    folder, network = exported
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    with pytest.raises(ExportError, match="other outputs"):
        verify_export(folder, network, token_batches()[0], rebuild=True)


def test_a_plain_module_loads_into_one_that_the_caller_builds(tmp_path):
    network = mlp()
    prune(network, sparsity=0.5)
    write_export(tmp_path / "model", network, torch.float32, None, Provenance(), torch.ones(1, 8))
    assert same_weights(snapshot(load(tmp_path / "model", mlp())), snapshot(network))
    with pytest.raises(InputError, match="network=MyNetwork"):
        load(tmp_path / "model")


def test_a_plain_module_with_tied_weights_is_written_as_the_same_bytes(tmp_path):
    network = torch.nn.Sequential(*[torch.nn.Linear(4, 4)] * 4)
    folders = [tmp_path / str(index) for index in range(4)]
    for folder in folders:
        write_export(folder, network, torch.float32, None, Provenance(), torch.ones(1, 4))
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1


def test_a_later_format_is_refused(exported):
    folder, _ = exported
    (folder / "prunelab.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        load(folder)


@pytest.mark.slow
def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    def write_half():
        with atomic(tmp_path / "file") as partial:
            partial.write_text("ha")
            raise OSError

    (tmp_path / "file").write_text("whole")
    with pytest.raises(OSError):  # noqa: PT011
        write_half()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "whole"}
