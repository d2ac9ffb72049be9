"""The verdict on every claim of both papers, and the slack of each explicit bound."""

from plotting import create_panels

import samplecx as sx


def compute_tables(is_quick):
    verdicts = sx.verify(["bastani.lem-G", "liu.lem-7b"] if is_quick else [], seed=0)
    return {"verdicts": verdicts.to_frame().assign(seed=verdicts.seed)}


def plot_figures(read_table):
    rows = read_table("verdicts")
    figure, [axes] = create_panels(1, 2, 7, 8)
    for ax, (paper, paper_rows) in zip(axes, rows.groupby(rows["id"].str.partition(".")[0]), strict=True):
        sx.plot_slack(paper_rows.assign(id=paper_rows["id"].str.removeprefix(f"{paper}.")), ax).set_title(
            paper.capitalize()
        )
    figure.suptitle("Slack of the explicit claims, from least to greatest over the points tried")
    return {"verdicts": figure}
