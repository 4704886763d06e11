import json
import sys

from benchmarks.publish import RESULTS, pages, rendered, write_result


def test_the_manuals_tables_are_those_of_the_raw_results():
    for page in pages():
        text = page.read_text(encoding="utf-8")
        assert text == rendered(text), f"{page.name} is stale. Run: python -m benchmarks.publish"


def test_each_raw_result_says_how_it_was_made_and_is_shown():
    manual = "".join(page.read_text(encoding="utf-8") for page in pages())
    for path in RESULTS.glob("*.json"):
        result = json.loads(path.read_text(encoding="utf-8"))
        assert result["command"].startswith(("python -m benchmarks.", "prism ")), path.name
        assert result["commit"], path.name
        assert result["hardware"]["cpu"], path.name
        assert f"<!-- table {path.stem}/" in manual, path.name
        assert path.stat().st_size < 50_000, path.name


def test_a_written_result_replaces_the_table_below_its_comment(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python3", "-m", "benchmarks.x", "--out", "/a/b/runs"])
    table = {"ours": {"Loss": 1.234, "Lead": (0.1, -0.05, 0.25)}, "theirs": {"Loss": 2}}
    write_result(tmp_path / "x.json", {"first": table}, seed=3)
    result = json.loads((tmp_path / "x.json").read_text())
    device = result["hardware"]["gpu"] or result["hardware"]["cpu"]
    comment = "<!-- table x/first .1f .0% -->\n"
    page = f"Before.\n\n{comment}| stale |\n\n<sub>Stale.</sub>\n\n| other |\n"
    assert rendered(page, tmp_path) == (
        f"Before.\n\n{comment}"
        "|  | Loss | Lead |\n"
        "| --- | --- | --- |\n"
        "| ours | 1.2 | 10% [\N{MINUS SIGN}5%, 25%] |\n"
        "| theirs | 2.0 |  |\n"
        f"\n<sub>Measured at commit {result['commit']} on {device} "
        "(`benchmarks/results/x.json`).</sub>\n"
        "\n| other |\n"
    )
    assert result["command"] == "python -m benchmarks.x --out runs"
    assert result["details"] == {"seed": 3}
