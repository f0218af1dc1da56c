"""Pruning in two real processes, against one."""

import json
import socket
import time
from pathlib import Path

import pytest
import torch

from prunelab.core.distributed import Processes
from tests.cluster.conftest import WATCHED, finished
from tests.cluster.solving import solutions, solve_in_two
from tests.support import block_matrices, same_weights, sparsity_of, tiny_lm

TWO = ["--trainer.devices=2", "--output_dir=out"]


def alike(one, other):
    ours, theirs = block_matrices(one.weights), block_matrices(other.weights)
    return float(torch.cat([((ours[name] == 0) == (theirs[name] == 0)).flatten() for name in theirs]).float().mean())


def test_the_dearest_jobs_are_given_out_first():
    assert Processes(0, 2).owners([1, 1, 5, 2, 1]) == [1, 1, 0, 1, 1]
    assert [list(Processes(index, 3).share(range(7))) for index in range(3)] == [[0, 1], [2, 3], [4, 5, 6]]


@pytest.mark.slow
def test_what_only_adds_up_gives_the_result_of_one_process(start, fit, config):
    stages = [
        {"method": "Minitron", "pattern": "neurons", "sparsity": 0.5},
        {"method": "PrunerZero", "sparsity": 0.125},
        {"method": "DSnoT", "sparsity": 0.25},
        {"method": {"class_path": "WandaPlusPlus", "init_args": {"rounds": 0}}, "sparsity": 0.375},
        {"method": "ADMM", "dense_targets": True, "sparsity": 0.4375},
        {"method": "tests.runs.faults.Watched", "dense_targets": True, "sparsity": 0.5},
    ]
    stages = [{"class_path": "Prune", "init_args": each} for each in stages]
    stages += [{"class_path": "Quantize", "init_args": {"format": "int8"}}]
    flags = [
        f"--stages={json.dumps(stages)}",
        "--pruning.calibration_samples=15",
        "--pruning.calibration_precision=fp32",
    ]
    two = finished(start("fit", f"--config={config}", *flags, *TWO))
    assert len(Path("solved.txt").read_text().split()) == 8
    one = fit(*flags, name="one")
    assert alike(two, one) >= 0.999
    for ours, theirs in zip(two.result["stages"], one.result["stages"], strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
    assert not any("each process ran all" in note for note in two.result["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_wanda_plus_plus_fits_as_well_on_shared_samples(start, fit, config, save_lm, kind):
    network = save_lm(tiny_lm(kind, num_key_value_heads=2))
    flags = [f"--model.network={network}", "--evaluate.kl_divergence=true", "--trainer.max_steps=0"]
    flags += ["--pruning.method=WandaPlusPlus", "--pruning.method.rate=1e-4", "--pruning.calibration_samples=15"]
    two = finished(start("fit", f"--config={config}", *flags, *TWO))
    one, unfitted = fit(*flags, name="one"), fit(*flags, "--pruning.method.rounds=0", name="unfitted")
    assert not any("ran all" in note for note in two.result["notes"])
    shared, alone, before = (run.result["metrics"]["final"]["kl_divergence"] for run in (two, one, unfitted))
    assert before - shared >= 0.75 * (before - alone) > 0


@pytest.mark.slow
def test_a_refinement_that_knows_nothing_of_processes_gets_all_samples(start, fit, config):
    flags = ["--pruning.method=tests.cluster.solving.Rescaled", "--trainer.max_steps=0"]
    two = finished(start("fit", f"--config={config}", *flags, *TWO))
    assert sum("each process ran all" in note for note in two.result["notes"]) == 1
    torch.testing.assert_close(two.weights, fit(*flags, name="one").weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_learned_recipe_is_as_good_and_ends_alike_in_both(start, fit, config, repository, save_lm, kind):
    flags = [
        f"--config={repository / 'configs/learned.yaml'}",
        f"--model.network={save_lm(tiny_lm(kind, num_key_value_heads=2, intermediate_size=32))}",
    ]
    flags += ["--pruning.learn.tokens=4000", "--trainer.max_steps=1", "--evaluate.kl_divergence=true"]
    flags += ["--model.learning_rate=1e-9"]
    two = finished(start("fit", f"--config={config}", *flags, *TWO, "--trainer.callbacks+=tests.training.probe.Probe"))
    one = fit(*flags, name="one")
    assert not any("each" in note and "ran all" in note for note in two.result["notes"])
    assert two.result["sparsity"]["achieved"] == one.result["sparsity"]["achieved"]
    divergences = [run.result["metrics"]["pruned"]["kl_divergence"] for run in (two, one)]
    assert divergences[0] <= 1.25 * divergences[1]
    assert same_weights(*(torch.load(f"rank{rank}.pt")["masks"] for rank in range(2)))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_process_that_dies_ends_the_run_which_goes_on_with_fewer(start, fit, config, command, rank):
    flags = [*WATCHED, "--trainer.max_steps=3", "--model.optimizer=SGD", "--pruning.calibration_precision=fp32"]
    Path("trap").write_text(f"{rank} SIGKILL")
    assert finished(start("fit", f"--config={config}", *flags, *TWO), expect=None).status  # both have closed its pipes
    assert time.time() - Path("job").stat().st_mtime < 20
    Path("solved.txt").unlink()
    resumed = fit(*flags)
    assert len(Path("solved.txt").read_text().split()) == 4
    assert resumed.result["repeatable"] is False
    expected = fit(*flags, "--data.batch_size=8", name="one")
    assert resumed.result["metrics"]["final"] == pytest.approx(expected.result["metrics"]["final"], rel=1e-4)
    assert sparsity_of(resumed.weights) == 0.5
    assert "the number of processes was 2 and is now 3" in fit(*flags, "--trainer.devices=3", expect=2).err
    assert command("test", "out", "--trainer.devices=2").status == 0


@pytest.mark.slow
def test_training_goes_on_with_fewer_processes_at_the_same_batch_size(start, fit, config, save_lm):
    flags = ["--model.optimizer=SGD", "--trainer.callbacks+=tests.runs.faults.Stop"]
    flags += [f"--model.network={save_lm(tiny_lm(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0))}"]
    assert "Saved step 2" in finished(start("fit", f"--config={config}", *flags, *TWO, SIGNAL_AT="0.1"), 1).err
    assert "don't divide" in fit(*flags, "--trainer.devices=3", expect=2).err
    torch.testing.assert_close(fit(*flags).weights, fit(*flags, "--data.batch_size=8", name="one").weights)


@pytest.mark.slow
def test_two_nodes_that_srun_starts_stop_and_resume_to_the_same_bits(start, config):
    def on_both_nodes(name, expect=0):
        with socket.create_server(("127.0.0.1", 0)) as free:
            step = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_STEP_NODELIST": "localhost,other"}
        step |= {f"SLURM_{key}": "2" for key in ("JOB_ID", "NTASKS", "STEP_NUM_TASKS", "STEP_NUM_NODES")}
        flags = ["fit", f"--config={config}", *WATCHED, "--trainer.num_nodes=2", f"--output_dir={name}"]
        nodes = [start(*flags, **step, SLURM_NODEID=rank, SLURM_PROCID=rank, SLURM_LOCALID="0") for rank in "01"]
        return [finished(node, expect, name) for node in nodes]

    Path("trap").write_text("0 SIGTERM")
    assert "Another process of the run has ended" in on_both_nodes("out", expect=1)[1].err
    first, second = on_both_nodes("out")
    assert ("Running in" in first.err, "Running in" in second.err, second.out) == (True, False, "")
    assert same_weights(first.weights, on_both_nodes("straight")[0].weights)


@pytest.mark.slow
def test_one_layer_solved_together_is_the_layer_solved_alone(tmp_path):
    torch.multiprocessing.spawn(solve_in_two, (tmp_path,), nprocs=2)
    for name, (weight, mask) in solutions().items():
        for rank in range(2):
            together = torch.load(tmp_path / f"{rank}.pt")[name]
            assert torch.equal(together[1], mask)
            torch.testing.assert_close(together[0], weight, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_three_processes_rank_and_search_as_one_does(start, fit, config, save_lm):
    stages = [
        {"class_path": "Shrink", "init_args": {"parameters": 0.95, "method": "Taylor", "units": ["neurons"]}},
        {"class_path": "Shrink", "init_args": {"parameters": 0.85, "method": "SLEB"}},
        {"class_path": "Shrink", "init_args": {"parameters": 0.5}},
    ]
    flags = [f"--stages={json.dumps(stages)}", "--pruning.calibration_precision=fp32"]
    flags += [f"--model.network={save_lm(tiny_lm('llama', num_hidden_layers=5))}", "--trainer.max_steps=0"]
    three = finished(start("fit", f"--config={config}", *flags, "--trainer.devices=3", "--output_dir=out"))
    one = fit(*flags, name="one")
    for ours, theirs in zip(three.result["stages"], one.result["stages"], strict=True):
        assert ours["parameters"] == theirs["parameters"]
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-3)
