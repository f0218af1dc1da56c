import base64
import csv
import io
import re
import time
from html.parser import HTMLParser
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

from prunelab.study.comparison import Comparison, Row, Spread
from prunelab.study.figures import draw_comparisons
from prunelab.study.page import _zeros_picture
from prunelab.study.tables import as_csv, as_latex, as_markdown


@pytest.mark.whole_report
def test_a_runs_page_stands_alone_shows_its_masks_and_keeps_text_as_text(fit):
    Path("<script>.txt").write_text(Path("train.txt").read_text())
    run = fit("--data.train=<script>.txt", "--schedule.end_step=2", name="<b>é")
    page, tags = (run.folder / "report.html").read_text("utf-8"), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert "&lt;script&gt;.txt" in page
    assert f"{run.result['metrics']['final']['perplexity']:.4f}" in page
    _, curves, first_mask, *_ = (attributes["src"] for tag, attributes in tags if tag == "img")
    assert curves.startswith("data:image/svg")
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(first_mask.partition(",")[2]))))
    assert np.array_equal(picture, 255 * (run.weights["transformer.h.0.attn.c_attn.weight"] == 0))
    assert "pruned by Magnitude" in page


def test_a_masks_picture_covers_the_whole_layer(tmp_path):
    weight = torch.ones(384, 2, 384)
    weight[192:, 1], weight[:192:2, 0] = 0, 0  # the lower right quarter, and half of the upper left
    save_file({"w": weight}, tmp_path / "w")
    with safe_open(tmp_path / "w", "pt") as file:
        picture = np.array(_zeros_picture(file.get_slice("w")))
    assert np.array_equal(picture, np.kron([[128, 0], [0, 255]], np.ones((96, 96))))


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure that is saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: saved.append(figure.axes) or save(figure, *a, **k))
    return saved


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.whole_report
def test_validation_is_plotted_at_the_step_where_it_was_measured(fit, drawn, accumulated):
    fit("--trainer.max_steps=6", f"--trainer.accumulate_grad_batches={accumulated}")
    (validation,) = (line for line in drawn[1][0].lines if line.get_label() == "validation")
    assert list(validation.get_xdata()) == [3, 6]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


@pytest.mark.slow
@pytest.mark.whole_report
def test_a_figure_names_its_methods_its_data_and_its_dense_line(fit, command, drawn):
    control = fit("--pruning.sparsity=0", name="control").result["metrics"]["final"]["perplexity"]
    for sparsity in (0.8, 0.95):
        fit(f"--pruning.sparsity={sparsity}", name=f"sweep/{sparsity}")
    other = fit("--pruning.method=Wanda", "--evaluate.stride=8", name="other").result["metrics"]["dense"]["perplexity"]
    command("report", "sweep", "control", "other", "--output", "a.png", "a.tex", "a.csv")
    first, second = drawn[-1]
    assert legend(first) == ["Magnitude", "dense control", "Pareto front, chosen on the validation split"]
    assert legend(second) == ["Wanda", "dense, not fine-tuned"]
    lines = [line for axes in drawn[-1] for line in axes.lines if line.get_label().startswith("dense")]
    assert [line.get_ydata()[0] for line in lines] == [control, other]
    assert [tick.get_text() for tick in first.get_xticklabels()] == ["80%", "95%"]
    for text in (first.get_title(), Path("a.tex").read_text()):
        assert "tokens of test.txt" in text
        assert not re.search("[0-9a-f]{8}", text)
    rows = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert [(row["pruning.method"], row["pruning.sparsity"]) for row in rows][-2:] == [
        ("Magnitude", "0.95"),
        ("Wanda", "0.5"),
    ]

    command("report", "sweep", "control", "--labels", "_ours $x$", "Baseline", "--log", "x", "y", "--output=a.png")
    (axes,) = drawn[-1]
    assert (legend(axes)[:2], axes.get_yscale()) == (["_ours $x$", "Baseline"], "log")
    assert np.diff(axes.xaxis.get_transform().transform([0, 0.9, 0.99])) == pytest.approx([np.log(10)] * 2)
    assert [command("report", "sweep", *args).status for args in (["--labels", "a", "b"], ["--log=x"])] == [2, 2]


def test_an_untrained_network_is_not_called_dense(fit, command):
    run = fit("--data=tests.cli.test_fit.Points", "--model.network={class_path: tests.cli.test_fit.Net}")
    for text in (command("report", "out").out, (run.folder / "report.html").read_text()):
        assert "Initial" in text
        assert "Dense" not in text


@pytest.mark.slow
def test_runs_are_grouped_over_seeds_and_kept_apart_by_protocol(fit, command):
    finals = [
        fit(f"--seed_everything={seed}", name=f"all/{seed}").result["metrics"]["final"]["perplexity"] for seed in (1, 2)
    ]
    fit("--pruning.sparsity=0.75", "--pruning.method=Wanda", name="all/wanda")
    fit("--evaluate.stride=8", name="all/strided")
    fit("--model.learning_rate=1e30", name="all/failed", expect=1)
    run = command("report", "all", "all/1", "--output", "a.md", "a.csv", "a.tex", "a.png", "a.pdf")
    assert "all/failed is left out: it is failed" in run.err
    assert "2 protocols" in run.out
    assert re.search(rf"Magnitude \| 2 \| 50.0% .* {fmean(finals):.2f} ± {stdev(finals):.2f}", Path("a.md").read_text())
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert [[bool(row[f"perplexity_{n}_final_mean"]) for n in (1, 2)] for row in rows] == [[1, 0], [1, 0], [0, 1]]
    assert Path("a.tex").read_text().count(r"\begin{table}") == 2
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open("a.png").width > 1000
    assert [
        command("report", *args).status for args in (["absent"], ["all", "--metric=f1"], ["all", "--output=a.doc"])
    ] == [2] * 3


def test_runs_that_prune_different_layers_are_compared_over_all_parameters(fit, command):
    runs = [fit("--pruning.exclude=*.c_fc", name="all/some"), fit(name="all/every")]
    command("report", "all", "--output=a.csv")
    rows = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert [float(row["sparsity"]) for row in rows] == [run.result["sparsity"]["model"] for run in runs]


def test_a_lottery_has_a_row_for_each_ticket_and_control(fit, command):
    flags = ["--pruning.sparsity=null", "--trainer.max_steps=-1", "--lottery.rounds=1", "--lottery.round_steps=2"]
    flags += ["--lottery.rate=0.5", "--lottery.controls=[random_mask]"]
    seeds = [fit(*flags, f"--seed_everything={seed}", name=f"all/{seed}").result["lottery"] for seed in (1, 2)]
    command("report", "all", "--output=a.csv")
    rows = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert [(float(row["sparsity"]), float(row["perplexity_final_mean"])) for row in rows] == [
        (sparsity, fmean(each["test"]["perplexity"] for each in same))
        for sparsity, *same in zip((0, 0.5, 0.5), *seeds, strict=True)
    ]


def test_a_long_legend_is_not_cut_off(tmp_path):
    rows = [comparison("loss", (0.5, index), name=f"{index} " + "long " * 20).rows[0] for index in range(20)]
    draw_comparisons([Comparison("", "loss", "weights", rows)], tmp_path / "a.png")
    pixels = np.array(Image.open(tmp_path / "a.png").convert("L"))
    assert pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 255
    assert len(pixels) > 40 * 8 / 72 * 200  # lines, points and dots per inch


def comparison(metric, *points, name="a"):
    figures = [{"final": Spread(-value, None), "validation": Spread(value, None)} for _, value in points]
    rows = [Row({"name": name}, 1, sparsity, each) for (sparsity, _), each in zip(points, figures, strict=True)]
    return Comparison("", metric, "weights", rows)


@pytest.mark.parametrize(("metric", "front"), [("loss", [0, 3]), ("accuracy", [2, 3])])
def test_the_pareto_front_is_chosen_on_validation(metric, front):
    found = comparison(metric, (0.5, 1), (0.5, 2), (0.7, 4), (0.9, 3))
    assert found.front == [found.rows[index] for index in front]


def test_names_are_escaped():
    found = [comparison("loss", (0.5, 1), name="a|b_c&<i>")]
    assert r"a\|b_c\&\<i\>" in as_markdown(found)
    assert r"a\textbar{}b\_c\&" in as_latex(found)


def test_the_pareto_front_is_the_obvious_one_and_a_table_of_thousands_is_quick():
    def comparison(count):
        points = np.random.default_rng(0).integers(20, size=(count, 2)) / 20
        rows = [
            Row({"n": str(n)}, 1, x, {"final": Spread(y + x / 2, None)}) for n, (x, y) in enumerate(points.tolist())
        ]
        return Comparison("", "loss", "weights", rows)

    small = comparison(200)
    points = [(row.sparsity, -row.figures["final"].mean) for row in small.rows]
    beaten = [any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in points) for own in points]
    assert [row not in small.front for row in small.rows] == beaten
    start = time.perf_counter()
    assert as_csv([comparison(20_000)]).count("\n") == 20_001
    assert time.perf_counter() - start < 20  # comparing all pairs would take minutes
