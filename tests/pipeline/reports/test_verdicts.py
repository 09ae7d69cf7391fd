"""The verdict that opens a report, the one table under it, and the figures as files."""

import re
import shlex
from xml.etree import ElementTree

import pytest

from pipeline import Project, ResultWarning
from tests.synthetic import add_run


def test_the_verdict_names_the_best_score_and_a_command_that_works(cli, db, query):
    add_run(db, "my run", samples=300)
    [(best,)] = query(
        "SELECT score FROM metrics WHERE member IS NULL GROUP BY score "
        "ORDER BY avg(auroc) DESC LIMIT 1"
    )
    for command in ("report", "compare"):
        printed = cli(command, "my run").out
        assert len(printed.splitlines()) <= 40
        assert re.search(rf"Best: {best}\b", printed)
    assert len(cli("report", "my run", "--all").out) > 2 * len(cli("report", "my run").out)
    cli(*shlex.split(re.search("Next: ood-pipeline (.*)", printed)[1]))
    assert query("SELECT score FROM thresholds") == [(best,)]


def test_one_member_is_not_shown_twice_and_its_other_names_still_work(cli, db):
    add_run(db, "run", members=1, samples=50)
    assert "avg_energy" not in cli("report", "run", "--all").out
    assert "avg_energy" in cli("report", "run", "--score", "avg_energy").out
    assert "avg_energy" in cli("report", "run", "--format", "csv").out


@pytest.mark.slow
def test_figures_are_vector_files_with_their_words(kaleido, cli, db, tmp_path):
    add_run(db, "run", samples=60)
    cli("report", "run", "--figures", tmp_path / "figures")
    drawings = sorted((tmp_path / "figures").glob("*.svg"))
    assert len(drawings) >= 4
    for path in drawings:
        root = ElementTree.parse(path).getroot()
        classes = {each.get("class") for each in root.iter() if "".join(each.itertext())}
        assert root.get("width") == "1000"
        assert "gtitle" in classes
        assert classes & {"xtitle", "ytitle"}
        assert not root.findall(".//{*}image")
        pdf = path.with_suffix(".pdf").read_bytes()
        assert pdf.startswith(b"%PDF")
        assert b"/Subtype /Image" not in pdf
        assert len(path.with_suffix(".csv").read_text().splitlines()) > 1
    page = Project(db)["run"].report().render("html")
    assert page.count("data:image/svg+xml;base64,") >= page.count("<figure>") > 1


def test_without_kaleido_the_report_stays_interactive_and_says_so(project, db, tmp_path):
    add_run(db, "run", samples=60)
    with pytest.warns(ResultWarning, match="need Kaleido"):
        [page] = project["run"].report().save_figures(tmp_path)
    assert "are interactive, and need scripts" in page.read_text()


def test_the_page_of_an_experiment_draws_the_score_that_was_asked_for(project, db):
    for seed in range(2):
        add_run(db, f"run {seed}", samples=40, seed=seed, experiment="trial", arm="plain")
    page = project.report(experiment="trial", score="avg_energy").render("html")
    assert re.findall("<h3>Methods by dataset: (.*)</h3>", page) == ["avg_energy"]
