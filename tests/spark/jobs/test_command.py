"""The command from its arguments to its files, mostly in this process and on the shared session."""

import gzip
import json
import os
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from spark_gbdt import Booster, train
from spark_gbdt.cli import main
from spark_gbdt.jobs.job_file import read_job_file
from tests.manual import ROOT, examples
from tests.spark.support import FEATURES, SPARK_CONF, train_small

pytestmark = [
    pytest.mark.spark,
    pytest.mark.classic("jobs list and move folders"),
    pytest.mark.usefixtures("working_directory"),
]

SMALL = "--model model --set maxIter=4 --set maxDepth=3 --set device=cpu"


@pytest.fixture
def rows(table):
    return table.select([*FEATURES, "band"]).to_pandas()


@pytest.fixture(scope="module")
def expected(table):
    return train_small(table, "band")


@pytest.fixture
def demo():
    """Rows with the columns of the demo's, where it puts them."""
    Path("conf").symlink_to(ROOT / "conf")
    random, params = np.random.RandomState(0), tomllib.loads((ROOT / "conf/flights.toml").read_text())["params"]
    flights = {name: random.randint(1, 13, 200) for name in [*params["inputCols"], "flight"]}
    flights |= {"carrier": random.choice(["AA", "B6"], 200), "late": random.randint(0, 2, 200)}
    Path("build/demo").mkdir(parents=True)
    for name in ("train", "test"):
        pq.write_table(pa.table(flights), f"build/demo/{name}.parquet")


def commands(page):
    return [
        shlex.split(line)
        for line in "".join(examples(ROOT / "docs/guides" / page, "sh")).replace("\\\n", "").splitlines()
    ]


def test_the_example_for_one_machine_starts_its_own_spark(demo):
    [words] = [words[1:] for words in commands("clusters.md") if words[:2] == ["spark-gbdt", "train"]]
    words += [f"--conf={name}={value}" for name, value in SPARK_CONF.items()]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "spark_gbdt", *words], env=environment, check=True, timeout=300)
    columns = read_job_file("conf/flights.toml").params["inputCols"]
    settings = {"objective": "logistic", "max_iter": 200, "max_depth": 8}
    expected = train(pq.read_table("build/demo/train.parquet"), "late", features=columns, **settings)
    assert Booster.load("build/demo/model").fingerprint() == expected.fingerprint()


def test_the_examples_of_the_manual_run(demo, monkeypatch, capsys):
    for program, *words in commands("jobs.md"):
        if program == "spark-gbdt":
            main(words)
        else:
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
    assert "Partial dependence" in Path("build/late.html").read_text("utf-8")
    assert len(pd.read_csv("build/scores.csv")) == len(pq.read_table("build/demo/scores")) == 200
    assert pq.read_table("build/scores").column_names == ["flight", "probability"]
    assert "flight" not in Booster.load("build/late").input_columns and Path("build/late.onnx").is_file()
    assert capsys.readouterr().out.count("On 200 rows") == 2

    Path("job.toml").write_text("".join(examples(ROOT / "docs/guides/jobs.md", "toml")))
    assert read_job_file("job.toml").score.missing == ["unknown"]


@pytest.mark.quick
def test_a_csv_as_people_save_it_gives_the_clean_model_and_scores(run, rows, table, expected):
    lines = rows.to_csv(index=False, sep=";", decimal=",", na_rep="NA").splitlines()
    text = "\r\n".join(["Flights in May;;;", "", *lines[:9], ";;;", "", *lines[9:], ""])
    Path("flights [1].csv").write_bytes(text.encode("utf-8-sig"))
    said = run(f"train 'flights [1].csv' --label band {SMALL}")
    assert said.out.splitlines()[-1] == expected.fingerprint()
    assert "numeric: hour, wind\n  categorical: carrier\n" in said.out and "decimal comma" in said.err

    run("score 'flights [1].csv' --model model --output scores.csv --set shapCol=shap")
    scores, probabilities = pd.read_csv("scores.csv", float_precision="round_trip"), expected.predict(table)
    np.testing.assert_array_equal(scores[[f"probability_{name}" for name in expected.classes]], probabilities)
    assert scores["predictedLabel"].tolist() == [expected.classes[at] for at in probabilities.argmax(axis=1)]
    np.testing.assert_allclose(scores["shap_2:wind"], expected.shap_values(table)[:, 2, 1], atol=1e-6)
    cells = pd.read_csv("scores.csv", dtype=str, na_filter=False)[rows.columns]
    assert [";".join(row) for row in cells.to_numpy()] == lines[1:]


def test_a_word_among_numbers_stops_the_job_and_its_flag_stays_with_the_model(run, rows, table, expected):
    Path("rows.csv.gz").write_bytes(gzip.compress(rows.to_csv(index=False, na_rep="calm").encode()))
    first = rows["wind"].isna().argmax() + 1
    with pytest.raises(SystemExit, match=f"'wind' looks like numbers.* 'calm' in data row {first} .*--missing calm"):
        run(f"train rows.csv.gz --label band {SMALL}")
    assert expected.fingerprint() in run(f"train rows.csv.gz --label band --missing calm {SMALL}").out

    found = json.loads(run("evaluate rows.csv.gz --model model --metrics logloss --json").out)
    assert found == {"rows": 600, "logloss": pytest.approx(metrics.log_loss(rows["band"], expected.predict(table)))}


def test_the_scores_of_a_large_label_keep_their_digits(run, table):
    rows = table.select(FEATURES).to_pandas().assign(arrival=1.7e9 + table["delay"].to_numpy())
    rows.to_csv("rows.csv", index=False)
    run(f"train rows.csv --label arrival {SMALL}")
    run("score rows.csv --model model --output scores.csv")
    scores = pd.read_csv("scores.csv", float_precision="round_trip")["prediction"]
    np.testing.assert_allclose(scores - 1.7e9, train_small(table, "delay").predict(table), rtol=0, atol=1e-4)


def test_another_encoding_is_asked_for(run, rows, expected):
    rows.to_csv("rows.csv", index=False, sep="\t", encoding="utf-16-le")
    with pytest.raises(SystemExit, match=r"not UTF-8.*--encoding utf-16"):
        run(f"train rows.csv --label band {SMALL}")
    assert expected.fingerprint() in run(f"train rows.csv --label band --encoding utf-16le {SMALL}").out


def test_a_csv_that_tasks_share_loses_no_row(spark, run, rows, table, expected):
    expected.save("model")
    rows[rows.columns[::-1]].rename(columns=str.upper).to_csv("rows.csv", index=False)
    spark.conf.set("spark.sql.files.maxPartitionBytes", 8000)
    try:
        run("score rows.csv --model model --output scores.jsonl")
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")
    scores = [json.loads(line) for line in Path("scores.jsonl").read_text("utf-8").splitlines()]
    assert [row["probability"] for row in scores] == expected.predict(table).tolist()


def test_the_writers_options_go_by_any_of_sparks_names(run, table, expected):
    expected.save("model")
    pq.write_table(table, "rows.parquet")
    run("score rows.parquet --model model --output plain.csv --output-option 'Delimiter=;'")
    run("score rows.parquet --model model --output packed.csv --output-option codec=gzip")
    parts = map(pd.read_csv, sorted(Path("packed.csv").glob("part-*.gz")))
    pd.testing.assert_frame_equal(pd.read_csv("plain.csv", sep=";"), pd.concat(parts, ignore_index=True))


def test_orc_and_json_lines(run, table, expected):
    pyarrow.orc.write_table(table, "rows.orc")
    lines = (json.dumps(row | {"wind": row["wind"] or "NA"}) for row in table.to_pylist())
    Path("rows.jsonl").write_text("\n".join(lines))
    for name in ("rows.orc", "rows.jsonl"):
        said = run(f"train {name} --label band --features {','.join(FEATURES)} --overwrite {SMALL}")
        assert expected.fingerprint() in said.out


def test_json_lines_that_spark_cannot_read_as_they_are(run):
    text = "".join(f'{{"label": {at % 2}, "city": "{"Zürich" if at % 2 else "Oslo"}"}}\r\n' for at in range(20))
    for content, message in (
        (b"", "rows.jsonl is empty"),
        (text.encode("utf-16"), "Save the file as UTF-8"),
        (text.encode("cp1252"), "--encoding windows-1252"),
    ):
        Path("rows.jsonl").write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            run(f"train rows.jsonl {SMALL}")
    run(f"train rows.jsonl --encoding windows-1252 {SMALL}")
    assert Booster.load("model").predict({"city": "Zürich"}) > 0.5 > Booster.load("model").predict({"city": "Oslo"})


def test_an_export_takes_rare_values_from_the_rows_that_it_is_given(run):
    Path("rows.txt").write_text("name;label\n" + "".join(f"p{at % 12};{at % 12 * 1.5}\n" for at in range(20)))
    run(f"train rows.txt --format csv {SMALL}")
    with pytest.raises(SystemExit, match=r"cannot be exported without .* 'name'.*--data"):
        run("export model --output model.json")
    run("export model --output model.out --format xgboost --data rows.txt --data-format csv")
    Booster.load("model").export("expected.json", data=pa.table({"name": [f"p{at}" for at in range(12)]}))
    assert Path("model.out.categories.json").read_text() == Path("expected.json.categories.json").read_text()


def test_numbers_that_are_stored_as_text_are_read_as_numbers(run):
    row = {"sale": {"price": "2.5", "shop": "7.5"}, "day": "2024-01-31", "zip": "00501", "city": "Oslo"}
    pq.write_table(pa.Table.from_pylist([row | {"label": f"{number}.5"} for number in range(20)]), "rows.parquet")
    said = "".join(run(f"train rows.parquet --categorical sale.shop {SMALL}"))
    assert "'sale.price' as numbers; 'day' as dates" in said and "(squared)" in said

    pq.write_table(pa.Table.from_pylist([row]).drop_columns("zip"), "new.parquet")
    with pytest.raises(SystemExit, match=r"no column 'zip' \(a feature of the model\)"):
        run("score new.parquet --model model --output scores")


def test_libsvm_with_signed_labels_and_a_narrower_file_to_score(run):
    Path("rows.svm").write_text("".join(f"{at % 2 * 2 - 1} 1:{at % 2} 5:{at % 3}\n" for at in range(60)))
    Path("new.svm").write_text("0 1:1\n0 2:1\n")
    run(f"train rows.svm {SMALL}")
    run("score new.svm --model model --output scores.csv")
    assert pd.read_csv("scores.csv")["predictedLabel"].tolist() == [1, -1]

    for text, message in (
        ("1 0:1\n", r"^Error: IllegalArgumentException: .*indices should be one-based.*$"),
        ("1 qid:1 1:1\n", "takes no qid"),
        ("", "has no rows"),
    ):
        Path("bad.svm").write_text(text)
        with pytest.raises(SystemExit, match=message):
            run("score bad.svm --model model --output scores.csv --overwrite")


def test_the_larger_of_two_numbers_is_the_positive_class(run):
    pq.write_table(pa.table({"x": [0, 1] * 20, "label": [5.0, 10.0] * 20}), "rows.parquet")
    run(f"train rows.parquet {SMALL}")
    booster = Booster.load("model")
    assert booster.classes == ["5", "10"] and booster.predict({"x": 1}) > 0.5


def test_catalog_tables_and_weighted_metrics(spark, run, frame, table):
    frame.write.saveAsTable("command_rows")
    try:
        with pytest.raises(SystemExit, match="pass --format table"):
            run(f"train command_rows --label delay {SMALL}")
        run(f"train command_rows --format table --label delay --weight weight --ignore id,late,band {SMALL}")
        predictions = train_small(table, "delay", weight="weight").predict(table)
        run("score command_rows --format table --model model --output command_scores --output-format table")
        assert [row.prediction for row in spark.table("command_scores").sort("id").collect()] == predictions.tolist()

        with pytest.raises(SystemExit, match="would replace the data"):
            run("score command_rows --format Table --model model --output command_rows --output-format TABLE")

        said = run("evaluate command_rows --format table --model model --json")
        errors, weights = np.abs(predictions - table["delay"]), table["weight"].to_numpy()
        rmse, mae = np.average(errors**2, weights=weights) ** 0.5, np.average(errors, weights=weights)
        assert json.loads(said.out) == pytest.approx({"rows": 600, "rmse": rmse, "mae": mae})
        assert "Training" not in said.err
    finally:
        spark.sql("drop table command_rows")
        spark.sql("drop table if exists command_scores")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Pass --label COLUMN.*no column 'label'"),
        ("--label bnad", "no column 'bnad'.*Did you mean 'band'"),
        ("--label band --ignore di", "no column 'di' .--ignore."),
        ("--label band --decimal ,", "--decimal is only for CSV"),
        ("--label band --master local", "Spark is running already"),
        ("--label band --where 'wnid > 0'", "`wnid` cannot be resolved"),
    ],
)
def test_mistakes_are_named_in_one_line(run, table, flags, message):
    pq.write_table(table, "rows.parquet")
    with pytest.raises(SystemExit, match=f"^Error: .*{message}.*$"):
        run(f"train rows.parquet {flags} {SMALL}")
    assert not Path("model").exists()
