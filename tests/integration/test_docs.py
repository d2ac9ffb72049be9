"""The examples in the documentation run, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import samplecx as sx

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "results/README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
NUMBER_PATTERN = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]\d+)?")
TIMING_PATTERN = re.compile(r"(certified +[\d,]+ +)\S+|roughly \S+ \w+")  # the "seconds" column, or a duration

pytestmark = pytest.mark.integration


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples_run_to_completion(page, capsys):
    exec("\n".join(find_code_blocks(page, "python")), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert re.search("violated .at 1 of 3 points" if page == "docs/claims.md" else "certified|conditional", printed)
    assert "partial" not in printed


def parse_line(line):
    """Return the words and the numbers of `line`, without its timings, which depend on the machine."""
    line = TIMING_PATTERN.sub(lambda match: match[1] or "", line)
    return NUMBER_PATTERN.sub("#", line).split(), [float(x.replace(",", "")) for x in NUMBER_PATTERN.findall(line)]


@pytest.mark.parametrize("block", [block for page in PAGES for block in find_code_blocks(page, "console")])
def test_console_example_matches_the_command_output(cli, block):
    command, *expected_lines = block.splitlines()
    run = cli(*shlex.split(command.removeprefix("$ samplecx")))
    assert run.returncode == 0, run.stderr
    printed = list(map(parse_line, run.stdout.splitlines()))
    for words, numbers in (parse_line(line) for line in expected_lines if line.strip() != "..."):
        assert (words, pytest.approx(numbers, rel=0.05)) in printed  # rounding differences between CPUs change counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", [x for page in PAGES for x in find_code_blocks(page, "sh") if x.startswith("samplecx")]
)
def test_shell_example_exits_with_status_0(cli, line):
    assert cli(*shlex.split(line)[1:]).returncode == 0


def test_example_claim_holds(tmp_path):
    (tmp_path / "mine.toml").write_text(*find_code_blocks("docs/claims.md", "toml"))
    assert sx.verify(tmp_path / "mine.toml")["mine.hoeffding"].verdict == "holds"


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read_page(page)):
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


BASTANI_MB = sx.load("bastani-mb")
RESULT_FACTORIES = {
    "n": lambda: sx.sample_complexity(BASTANI_MB, eps=0.2),
    "accuracy": lambda: sx.accuracy(BASTANI_MB, n=10),
    "predicted accuracy": lambda: sx.accuracy(BASTANI_MB, n=10**15),
    "probability": lambda: sx.failure_probability(BASTANI_MB, n=10, eps=0.3),
    "curve": lambda: sx.failure_curve(BASTANI_MB, eps=0.3, n_max=20),
    "compare": lambda: sx.compare(sx.load("linear"), ["mb"], eps=0.5),
    "sweep": lambda: sx.sweep(BASTANI_MB, eps=[0.2, 0.4]),
    "uniform": lambda: sx.uniform(sx.load("coin"), "value", n=10, steps=2),
    "stationary": lambda: sx.stationary_points(sx.load("ladder"), n=10**4, radius=2, replications=60),
    "verify": lambda: sx.verify("liu.lem-7b"),
}


@pytest.mark.parametrize("name", RESULT_FACTORIES)
def test_result_plots_on_given_axes_and_has_short_repr(name):
    result, ax = RESULT_FACTORIES[name](), Figure().subplots()
    assert result.plot(ax) is ax and ax.has_data() and ax.get_xlabel() and ax.get_ylabel()
    assert "array(" not in repr(result) and len(repr(result)) < 2000


def test_plot_preserves_interactive_mode_of_notebook_backend(python, tmp_path):
    """A notebook's backend enables Matplotlib's interactive mode when the first figure loads the backend."""
    backend = "from matplotlib.backends.backend_agg import FigureCanvas, mpl\nmpl.interactive(True)"
    (tmp_path / "notebook_like.py").write_text(backend)
    cell = "import matplotlib, samplecx as sx; sx.accuracy(sx.load('linear'), n=5).plot()\n"
    cell += "print(matplotlib.is_interactive())"
    assert python("-c", cell, MPLBACKEND="module://notebook_like").stdout == "True\n"
