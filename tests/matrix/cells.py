"""Run some features together on a family, and judge the export with plain transformers."""

import contextlib
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import prunelab
from prunelab.cli import main
from tests.matrix.families import WINDOW, byte_level_tokenizer

UNITS = ("neurons", "heads", "layers", "hidden", "experts")
MASKS = ("masks", "2:4")
FORMATS = ("packed", "gguf", "onnx")
FEATURES = (*MASKS, *UNITS, "rotate", "int4", "LoRA", "offload", *FORMATS)


def flags_for(features):
    units = [name for name in UNITS if name in features]
    masks = any(name in features for name in MASKS) or not (units or "int4" in features)
    flags = [f"--export.formats=[{','.join(['safetensors', *(name for name in FORMATS if name in features)])}]"]
    if is_plain_cut(features):
        flags += [f"--pruning.pattern={units[0]}", "--pruning.sparsity=0.25"]
        flags += ["--pruning.refit=false"]
    elif units:
        flags += ["--shrink.parameters=0.95", f"--shrink.units=[{','.join(units)}]"]
    if masks:
        flags += ["--pruning.pattern=2:4" if "2:4" in features else "--pruning.sparsity=0.5"]
    flags += ["--pruning.quantize=int4"] * ("int4" in features) + ["--model.offload=disk"] * ("offload" in features)
    flags += ["--pruning.method=Magnitude"] * is_plain_cut(features)
    flags += ["--pruning.rotate=true"] * ("rotate" in features)
    return flags + (["--model.finetune=LoRA", "--trainer.max_steps=2"] if "LoRA" in features else [])


def is_plain_cut(features):
    """One kind of unit with no refit, which must equal silencing them."""
    return len(set(features) & set(UNITS)) == 1 and not set(features) & {*MASKS, "rotate", "int4", "LoRA"}


def fit(output, *flags):
    usual = ["--model.network=./source", "--trainer.max_steps=0", "--trainer.logger=false", "--trainer.accelerator=cpu"]
    usual += ["--trainer.enable_progress_bar=false", "--evaluate.continuations=0", "--trainer.limit_val_batches=0"]
    usual += ["--pruning.calibration_samples=8", "--pruning.calibration_precision=fp32", "--model.learning_rate=0.01"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(["fit", *usual, f"--output_dir={output}", *flags])
    return status, said.getvalue()


def run_cell(family, features):
    """In an empty working folder. True if the features work, and False if they are refused before any work."""
    family.save(Path("source"))
    data = family.write_data()
    status, said = fit("run", *data, *flags_for(features))
    if status == 2:
        assert not Path("run").exists(), f"refused after work had begun: {said}"
        return False
    assert status == 0, said
    source = family.auto_class.from_pretrained("source").eval()
    export, loading = family.auto_class.from_pretrained("run/model", output_loading_info=True)
    assert not any(loading.values())
    result, batches = json.loads(Path("run/result.json").read_text()), family.test_batches()
    with torch.no_grad():
        assert result["metrics"]["dense"]["loss"] == pytest.approx(_loss(source, batches), rel=1e-4)
        assert result["metrics"]["final"]["loss"] == pytest.approx(_loss(export, batches), rel=1e-4)
        assert Path("run/model/LICENSE").read_bytes() == Path("source/LICENSE").read_bytes()
        _check_weights(features, source, export, result, batches[0][0])
        _check_formats(features, export, batches[0][0], result)
    if "offload" in features:
        assert fit("held", *data, *flags_for([name for name in features if name not in ("offload", *FORMATS)]))[0] == 0
        torch.testing.assert_close(*(load_file(f"{name}/model/model.safetensors") for name in ("run", "held")))
    return True


def _loss(model, batches):
    total = sum(float(model(**batch, **_uncached(model)).loss) * count for batch, count in batches)
    return total / sum(count for _, count in batches)


def _uncached(model):
    return {"use_cache": False} if hasattr(model, "generate") else {}


def _logits(model, batch):
    return model(**batch, **_uncached(model)).logits


def _assert_near(found, expected, tolerance=1e-3):
    assert (found - expected).norm() <= tolerance * expected.norm()


def _check_weights(features, source, export, result, batch):
    units = [name for name in UNITS if name in features]
    if units:
        assert export.num_parameters() <= (0.99 if is_plain_cut(features) else 0.95) * source.num_parameters()
    if is_plain_cut(features):
        _SILENCERS[units[0]](source, export)
        _assert_near(_logits(export, batch), _logits(source, batch))
    if result["sparsity"]["unit"] != "weights":
        return
    weights = dict(export.named_parameters())
    targets = {name if name in weights else f"{name}.weight" for name in (layer["name"] for layer in result["layers"])}
    assert sum(weights[name].numel() for name in targets) > 0.5 * export.num_parameters()
    for name in targets:
        is_transposed = type(export.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
        matrix = weights[name].T if is_transposed else weights[name]
        if result["sparsity"]["target"]:
            assert (
                (matrix == 0).float().mean() >= 0.5
                if "int4" in features
                else (matrix == 0).sum() == matrix.numel() // 2
            )
        if "2:4" in features:
            assert matrix.reshape(-1, 4).count_nonzero(1).max() == 2
        if "int4" in features and matrix.shape[-1] % 32 == 0:
            assert max(len(group.unique()) for group in matrix.reshape(-1, 32)[:64]) <= 16
    if "rotate" in features:
        assert _loss_change(result, "Rotate") == pytest.approx(0, abs=0.03)
        assert units or export.num_parameters() == source.num_parameters()
    elif not units and "LoRA" not in features:
        for name, tensor in source.state_dict().items():
            assert name in targets or torch.equal(export.state_dict()[name], tensor), name
    if "LoRA" in features:
        assert _loss_change(result, "Train") != 0


def _loss_change(result, name):
    losses = [result["metrics"]["dense"]["loss"], *(stage["metrics"]["loss"] for stage in result["stages"])]
    index = [stage["name"] for stage in result["stages"]].index(name)
    return losses[index + 1] - losses[index]


def _survivors(whole, cut, axis):
    """Which of a tensor's slices along an axis are still there, known by their values."""
    return torch.isin(*(each.movedim(axis, 0).flatten(1)[:, 0] for each in (whole, cut)))


def _silence_inputs(source, export):
    for name, layer in source.named_modules():
        axis = 0 if type(layer).__name__ == "Conv1D" else 1
        if isinstance(layer, nn.Linear) or axis == 0:
            cut = export.get_submodule(name).weight
            if cut.shape[axis] < layer.weight.shape[axis]:
                layer.weight.movedim(axis, 0)[~_survivors(layer.weight, cut, axis)] = 0
        elif name.endswith(".experts"):
            for whole, cut in zip(layer.down_proj, export.get_submodule(name).down_proj, strict=True):
                whole[:, ~_survivors(whole, cut, axis=1)] = 0


def _silence_hidden(source, export):
    reader = next(name for name, _ in source.named_parameters() if name.endswith(("q_proj.weight", "qkv_proj.weight")))
    gone = ~_survivors(*(each.get_parameter(reader) for each in (source, export)), axis=1)
    for name, weight in source.named_parameters():
        for axis, size in enumerate(export.get_parameter(name).shape):
            if size != weight.shape[axis]:
                weight.movedim(axis, 0)[gone] = 0


def _silence_layers(source, export):
    kept = {float(weight.flatten()[0]) for weight in export.parameters() if weight.ndim == 2}
    for block in next(each for each in source.modules() if isinstance(each, nn.ModuleList)):
        if float(next(weight for weight in block.parameters() if weight.ndim == 2).flatten()[0]) not in kept:
            block.register_forward_hook(lambda _, args, out: args[0] if torch.is_tensor(out) else (args[0], *out[1:]))


def _silence_experts(source, export):
    """Each router loses the rows of the experts that went, and everything that is counted in experts follows."""
    for name, mixture in source.named_modules():
        if hasattr(mixture, "experts"):
            cut = export.get_submodule(name)
            kept = _survivors(mixture.experts.down_proj, cut.experts.down_proj, axis=0)
            for module in (mixture, mixture.gate, mixture.experts):
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    tensor.data = tensor.data[kept]
                for key in {"num_experts", "n_routed_experts"} & vars(module).keys():
                    setattr(module, key, int(kept.sum()))


_SILENCERS = {"neurons": _silence_inputs, "heads": _silence_inputs, "hidden": _silence_hidden}
_SILENCERS |= {"layers": _silence_layers, "experts": _silence_experts}


def _check_formats(features, export, batch, result):
    expected = _logits(export, batch)
    if "packed" in features:
        torch.testing.assert_close(prunelab.load("run/packed").state_dict(), export.state_dict(), rtol=0, atol=0)
        _assert_near(_logits(prunelab.load("run", runtime="sparse"), batch), expected)
    if "onnx" in features:
        import onnxruntime

        session = onnxruntime.InferenceSession("run/model.onnx")
        inputs = batch | ({"attention_mask": torch.ones_like(batch["input_ids"])} if "input_ids" in batch else {})
        found = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})[0]
        _assert_near(torch.from_numpy(found), expected)
    if "gguf" in features:
        if export.config.model_type != "gemma":  # which transformers can't read
            _assert_near(_logits(prunelab.load("run/model.gguf"), batch), expected, 1e-2)  # in F16
        if export.config.model_type != "gemma" and "offload" not in features:
            assert result["metrics"]["gguf"]["loss"] == pytest.approx(result["metrics"]["final"]["loss"], rel=1e-2)
        if shutil.which("llama-perplexity"):
            _check_in_llama_cpp(export)


def _check_in_llama_cpp(export):
    """It scores the second half of each chunk."""
    Path("long.txt").write_text(Path("train.txt").read_text() * 10)  # it loses the end of its log on exit
    options = ["-m", "run/model.gguf", "-f", "long.txt", "-c", WINDOW, "-b", WINDOW, "-t", 1]
    run = subprocess.run(["llama-perplexity", *map(str, options)], capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stderr[-1000:]
    ids = torch.tensor(byte_level_tokenizer()(Path("train.txt").read_text()).input_ids[: 4 * WINDOW]).view(4, WINDOW)
    expected = export(ids, labels=ids.masked_fill(torch.arange(WINDOW) <= WINDOW // 2, -100)).loss.exp()
    assert float(re.search(r"\[4\]([\d.]+)", run.stdout)[1]) == pytest.approx(float(expected), rel=0.01)
