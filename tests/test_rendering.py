"""What a reader sees: the report and the MLflow UI in Chromium, and the tables in pdflatex."""

import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from helpers import TINY
from playwright.sync_api import expect, sync_playwright
from synthetic import AXES, make_cells, make_record, rich_record

from fsray import Claim
from fsray.analysis.exhibits.accuracy import accuracy_table
from fsray.analysis.latex import latex
from fsray.analysis.results import write_results
from fsray.cli.study_files import load_study

pytestmark = pytest.mark.rendering

ODD = r"[*]<img src=x>\end{table} #$%&_^~|`'" + '"é中γ'
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"These tests need {names[0]} on the PATH."
    return found


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        chromium = program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def results(data, tmp_path_factory):
    grid = TINY | {"norm": ["bn", "fn"], "method": ["baseline", "adabn"], "seed": [0, 1]}
    grid |= {"shots": [1, 2]}
    return load_study("ablation_affines").run(set=grid, data=data, out=tmp_path_factory.mktemp("o"))


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    claims = [Claim(ODD, {"norm": "fn"}, {"norm": "bn"})]
    record = rich_record(("eurosat", ODD), claims=claims, question=ODD)
    return write_results(record, tmp_path_factory.mktemp("odd")).folder


@pytest.fixture
def ui_url(results):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--out", results.folder.parents[1], "--port", str(port), "--no-browser"]
    with subprocess.Popen(
        [sys.executable, "-m", "fsray", "ui", *options], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("http"))
            deadline = time.monotonic() + 120
            while not is_served(port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield url.strip()
        finally:
            server.terminate()


def is_served(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def open_report(browser, folder, width):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    for summary in page.locator("summary").all():
        summary.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    widths = page.locator("img").evaluate_all("images => images.map(each => each.naturalWidth)")
    assert len(widths) == len(list(folder.glob("figures/*.png"))) > 0
    assert all(widths)
    return page


@pytest.mark.parametrize("width", [1280, 375])
def test_the_report_opens_with_the_verdicts_and_fits_the_window(browser, results, width):
    page = open_report(browser, results.folder, width)
    expect(page.locator("h2").first).to_have_text("Verdicts")
    expect(page.locator(".verdict").first).to_be_visible()
    assert page.locator(".verdict").all_inner_texts() == results.claims["verdict"].tolist()
    first_row = page.locator("#table tbody tr").first.locator("td")
    assert first_row.all_inner_texts() == results.table.blocks[0].rows[0]


def test_names_read_as_they_were_typed(browser, odd_names):
    page = open_report(browser, odd_names, 375)
    for place in (".question", ".claims b"):
        expect(page.locator(place)).to_have_text(ODD)
    assert ODD in page.locator("#table th").all_inner_texts()


def test_runs_are_filtered_grouped_charted_and_compared_in_mlflow(browser, results, ui_url):
    page = browser.new_page(viewport={"width": 1900, "height": 1400})
    page.set_default_timeout(60_000)
    page.goto(ui_url)
    count = page.get_by_text(re.compile(r"\d+ matching runs?"))
    expect(count).to_have_text(f"{len(results.cells)} matching runs")  # and no shared stage

    page.locator("label:has(input[value=CHART])").click()
    expect(page.locator(".parcoords .dimension")).to_have_count(5)  # 4 axes and the accuracy
    scatter = page.locator(".js-plotly-plot", has_text="adaptation_flops_overhead").first
    expect(scatter.locator(".scatterlayer .point")).to_have_count(len(results.cells))
    page.locator("label:has(input[value=TABLE])").click()

    search = page.get_by_test_id("search-box")
    search.fill(search.input_value() + " and params.method = 'adabn' and params.shots = '2'")
    search.press("Enter")
    expect(count).to_have_text("4 matching runs")
    names = [f"{norm}/adabn/novel/2-shot/seed-0" for norm in ("bn", "fn")]
    for name in names:
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
        row.get_by_role("checkbox", name="toggle row selection").check()
    page.get_by_role("button", name="Compare", exact=True).click()

    expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
    for name in names:
        expect(page.get_by_role("cell", name=name).first).to_be_attached()
    compared = results.cells.query("method == 'adabn' and shots == 2 and seed == 0")
    expect(page.get_by_role("grid").get_by_role("link", name="accuracy")).to_be_attached()
    metrics = " ".join(page.get_by_role("grid").all_inner_texts())
    shown = list(map(float, re.findall(r"\d+(?:\.\d+)?", metrics)))
    assert all(pytest.approx(each, abs=0.01) in shown for each in compared["accuracy"])

    page.goto(ui_url)
    page.reload()
    page.get_by_role("button", name="Group by").click()
    page.get_by_role("menuitemcheckbox", name="norm", exact=True).click()
    for norm in ("bn", "fn"):
        expect(page.get_by_text(f"Group: {norm}").first).to_be_attached()


def compiles(folder, name):
    command = [program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", name]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert log.returncode == 0, log.stdout[-2000:]
    assert not re.search(r"Float too large|Overfull \\hbox \(\d\d", log.stdout), log.stdout[-2000:]
    return (folder / name).with_suffix(".pdf").stat().st_size > 0


def test_every_table_compiles_within_a_paper(results, odd_names, tmp_path):
    tables = [*results.folder.rglob("*.tex"), *odd_names.rglob("*.tex")]
    inputs = "".join(
        rf"\input{{{shutil.copy(file, tmp_path / f'{number}.tex').name}}}\clearpage"
        for number, file in enumerate(tables)
    )
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    assert len(tables) > 10
    assert compiles(tmp_path, "paper.tex")


def test_a_long_and_wide_table_compiles_alone(tmp_path):
    axes = AXES | {"ways": range(2, 50), "target": list("abcdefghij"), "seed": [0]}
    table = accuracy_table(make_record(make_cells(axes, episodes=2)))
    (tmp_path / "table.tex").write_text(latex(table))
    assert compiles(tmp_path, "table.tex")
