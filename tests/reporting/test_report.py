"""The files that `report` writes."""

import csv
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import folders
import needs
import pytest
from folders import evaluation, group, steps

from ripo_jax.core.errors import UserError
from ripo_jax.reporting import answers, report


def test_the_command_reports_a_run_in_progress_without_loading_jax(tmp_path):
    run = folders.write(tmp_path / "run", metrics=steps(reward=[0.25, 0.5], grad_norm=[None, None]))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    out = tmp_path / "new" / "page.html"
    code = "import sys; from ripo_jax import cli; cli.main(); assert 'jax' not in sys.modules"
    command = [sys.executable, "-c", code, "report", run, f"--out={out}"]
    result = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, f"Report: {out}\n"), result.stderr
    page = out.read_text()
    assert "2 of 3" in page and "0.375" in page and re.findall('id="plot-(.*?)"', page) == ["reward"]


def test_a_run_that_has_only_begun_and_a_model_that_was_only_evaluated(tmp_path):
    begun = folders.write(tmp_path / "begun")
    hub = folders.write(tmp_path / "hub", metrics=None, evaluations=[evaluation(0, [0, 0.25])])
    report.write([begun], tmp_path / "begun.html", tmp_path / "paper")
    page = (tmp_path / "begun.html").read_text()
    assert all(text in page for text in ("No step has been", "Nothing has been evaluated", "No answers have been"))
    report.write([begun, hub], tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "only evaluated" in page and "<span>12.5</span>" in page and 'id="plot-pass_at_k_1_aime"' in page


def test_the_report_of_a_long_run_stays_small_and_says_that_it_holds_a_sample(tmp_path):
    rows = [row for q in range(6) for row in group(q, [0, 1] * 4, "word " * 4000)]
    rollouts = dict.fromkeys([1, *range(100, 1401, 100)], rows)
    run = folders.write(tmp_path / "run", metrics=steps(reward=[i % 7 for i in range(1400)]), rollouts=rollouts)
    report.write([run], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert len(page) < 1.2 * answers.MOST_CHARACTERS < sum(f.stat().st_size for f in run.glob("rollouts/*")) / 2
    assert f"A sample of {answers.MOST_GROUPS_OF_A_RUN} groups from {answers.MOST_STEPS} of 15 logged steps" in page
    assert 'data-step="1"' in page and 'data-step="1400"' in page


SOURCE = r"=SUM(A1) $\nope{$ 5%_&"
METHOD = "@a$b$<i>"


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    lines = [evaluation(step, [score] * 3, SOURCE) for step, score in ((0, 0.5), (5, 0.75), (9, 0.25))]
    run = folders.write(folder / "run", objective={"name": METHOD}, evaluations=lines)
    report.write([run], folder / "page.html", folder / "out")
    return folder / "out"


def test_the_csv_holds_plain_numbers_and_no_formula(paper):
    head, *rows = csv.reader((paper / "table.csv").read_text().splitlines())
    scores = [f"'{SOURCE}", f"'{SOURCE} low", f"'{SOURCE} high"]
    assert head == ["experiment", "checkpoint", "step", "seeds", *scores, "interval_over"]
    expected = (("before", "0", "0.5"), ("best", "5", "0.75"), ("last", "9", "0.25"))
    assert rows == [[f"'{METHOD}", kind, step, "1", score, score, score, "problems"] for kind, step, score in expected]
    (row,) = csv.DictReader((paper / "differences.csv").read_text().splitlines())
    assert (row["checkpoint"], row["minus_checkpoint"], row[f"'{SOURCE}"]) == ("last", "before", "-0.25")


def test_the_latex_escapes_names(paper):
    lines = (paper / "table.tex").read_text().splitlines()
    assert r"Method & Checkpoint & Step & =SUM(A1) \$\textbackslash{}nope\{\$ 5\%\_\& \\" in lines
    assert r"@a\$b\$\textless{}i\textgreater{} & best & 5 & $75.0$ \\" in lines
    assert r"$-25.0$ {\scriptsize $[-25.0, -25.0]^\dagger$}" in (paper / "differences.tex").read_text()


def test_each_plot_is_a_pdf_and_an_svg_whose_labels_are_plain_text(paper):
    names = [f"{kind}_1_SUM_A1_nope_5" for kind in ("avg", "pass_at_k")]
    assert sorted(file.stem for file in paper.glob("*.svg")) == names
    for name in names:
        assert (paper / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        texts = {element.text for element in ElementTree.parse(paper / f"{name}.svg").iterfind(".//{*}text")}
        assert {SOURCE, METHOD} <= texts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", None, "is not the folder of a run"),
        ("config.json", '{"model_type": "qwen2"}', "is not the record of a run"),
        ("config.json", '{"format_version": 1}', "is not the record of a run"),
        ("config.json", '{"format_version": 99, "config": {"seed": 0}}', "newer ripo_jax"),
        ("metrics.jsonl", '{"step": 1}\n{"ste\n{"step": 3}\n', "metrics.jsonl, line 2 is not a JSON object"),
        ("eval.jsonl", '{"step": 1}\n', "eval.jsonl, row 1 has no source"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, name, text, message):
    file = folders.write(tmp_path / "run") / name
    file.write_text(text) if text else file.unlink()
    with pytest.raises(UserError, match=message):
        report.write([file.parent], tmp_path / "page.html")


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    run = folders.write(tmp_path / "run")
    with pytest.raises(UserError, match="is a folder. Give --out the name of a file"):
        report.write([run], tmp_path)
    with pytest.raises(UserError, match="Cannot use .*config.json"):
        report.write([run], tmp_path / "page.html", run / "config.json")
