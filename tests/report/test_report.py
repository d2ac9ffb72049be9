"""The report renders each claim, and escapes the text of claim files in every format."""

import csv
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from samplecx.report.latex import escape_latex_text

MARKUP_ID = "=1+1 </h3><script>document.title='run'</script> \\input{x} $^_{%#& ../../up"
CLAIMS = f"""
[[claim]]
id = '''{MARKUP_ID}'''
source = "<img src=x onerror=document.title='run'>"
reading = "@SUM(1)"
problem = "coin"
upper = "sqrt(1 / eps^2)"
assume = "eps < 1"
over = {{ eps = [0.1, 0.2] }}

[[claim]]
id = "huge"
problem = "ladder"
quantity = "stationary_distance"
upper = "1e400 / n"
over = {{ n = 10000, radius = 2 }}
"""
MODEL = """
import pathlib
import samplecx as sx
pathlib.Path("ran").touch()
problem = sx.load("coin")
"""


class ElementCollector(HTMLParser):
    def __init__(self):
        super().__init__()
        self.elements = []
        self.text = ""

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    (directory / "claims.toml").write_text(CLAIMS)
    command = [sys.executable, "-m", "samplecx", "verify", "claims.toml", "--strict"]
    run = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (1, "Wrote samplecx-report/report.html\n")
    return directory / "samplecx-report"


@pytest.mark.integration
def test_report_has_png_and_pdf_for_each_figure(report_directory):
    figures = sorted(path.name for path in (report_directory / "figures").glob("[!.]*"))
    assert (len(figures), figures[-4:]) == (6, ["huge.landscape.pdf", "huge.landscape.png", "huge.pdf", "huge.png"])


@pytest.mark.integration
def test_csv_and_latex_tables_escape_claim_text(report_directory):
    with (report_directory / "verdicts.csv").open(encoding="utf-8") as table:
        assert next(csv.DictReader(table))["id"] == f"'{MARKUP_ID}"
    latex = (report_directory / "verdicts.tex").read_text(encoding="utf-8")
    assert r"\textbackslash{}input\{x\} \$\textasciicircum{}\_\{\%\#\&" in latex
    assert r"$\sqrt{\frac{1}{{\varepsilon }^{2}}}$" in latex


@pytest.mark.integration
def test_html_page_escapes_claim_text_and_loads_no_external_resource(report_directory):
    page = ElementCollector()
    page.feed((report_directory / "report.html").read_text(encoding="utf-8"))
    assert MARKUP_ID in page.text
    assert "<img src=x onerror" in page.text
    assert "script" not in {tag for tag, _ in page.elements}
    attributes = [item for _, element_attributes in page.elements for item in element_attributes.items()]
    assert [name for name, _ in attributes if name.startswith("on")] == []
    assert {value[:5] for name, value in attributes if name in ("src", "href")} == {"data:", "#clai"}


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_browser_renders_sections_in_order_and_runs_no_script(report_directory, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = subprocess.run(
        [*command, (report_directory / "report.html").as_uri()], capture_output=True, text=True, check=True
    ).stdout
    assert not re.search(r"<script|<img src=\"?x|<title>run", page)
    assert {address[:5] for address in re.findall(r'<\w+ (?:src|href)="([^"]*)', page)} == {"data:", "#clai"}
    assert (
        page.index("Findings")
        < page.index("is violated as printed")
        < page.index("<mfrac>")
        < page.index("samplecx n coin")
    )
    assert "at the points tried" in page


@pytest.mark.integration
def test_claim_file_runs_a_model_only_if_passed_with_model_option(cli, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/model.py").write_text(MODEL)
    (tmp_path / "in/c.toml").write_text(
        '[[claim]]\nid = "c"\nproblem = "model.py:problem"\nupper = 1000\nover.eps = 0.1'
    )
    for command in (["verify"], ["bounds", "--eps", 0.1], ["verify", "--model", "other.py:problem"]):
        run = cli(*command, "in/c.toml")
        assert run.returncode == 2
        assert "--model in/model.py:problem" in run.stderr
    assert not (tmp_path / "ran").exists()
    assert "holds" in cli("verify", "in/c.toml", "--model", "./in/model.py:problem").stdout


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("定理 θεώρημα лемма café", "定理 θεώρημα лемма café"),
        ("α-bound ≤ Ω_1", r"$\alpha$-bound $\le$ $\Omega$\_1"),
        ("a\n\x1b", r"a\textbackslash{}n\textbackslash{}x1b"),
    ],
)
def test_latex_escaping_preserves_every_character(text, expected):
    assert escape_latex_text(text) == expected
