"""What the command does before it starts Spark, or without it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import train
from spark_gbdt.cli import main
from spark_gbdt.cli.arguments import build_job, build_params, parse_arguments
from tests.manual import ROOT
from tests.utils.versions import pretend_versions

WITHOUT_PYSPARK = "import sys; sys.modules['pyspark'] = None; from spark_gbdt.cli import main; main()"


@pytest.fixture(scope="module")
def booster():
    hour = np.arange(100) % 24
    return train(pa.table({"hour": hour, "late": hour > 12}), label="late", max_iter=2, device="cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, booster):
    monkeypatch.chdir(tmp_path)
    booster.save("model")
    return tmp_path


def test_flags_override_the_job_file(folder):
    (folder / "job.toml").write_text('model = "m"\n[train]\npath = "a"\nmissing = ["-"]\noptions = { sep = ";" }')
    flags = ["--data", "b", "--missing=-9", "--sep", "|", "--task", "ranking", "--features", 'x, "y,z"']
    arguments = parse_arguments(["train", "job.toml", *flags, "--label", "2020", "--set", "stepSize=0.5"])
    job = build_job(arguments)
    assert (job.model, job.task, job.train.path) == ("m", "ranking", "b")
    assert (job.train.missing, job.train.options) == (["-", "-9"], {"sep": "|"})
    assert build_params(arguments) == {"labelCol": "2020", "inputCols": ["x", "y,z"], "stepSize": 0.5}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train rows.csv --label late", "Pass --model PATH"),
        ("train --model m", "Pass the data's path"),
        ("train a.csv --data b.csv --model m", "Both a.csv and --data"),
        ("train rows.csv --model m --set maxIters=3", "Did you mean 'maxIter'"),
        ("train rows.csv --model m --properties-file absent", "absent: No such file"),
        ("score rows.csv --model m", "Pass --output PATH"),
        ("evaluate rows.csv --model m --set maxIter=3", "not a parameter of evaluation"),
        ("export model --output model.bin", "Pass --format"),
        ("export model --output model --format onnx --overwrite", "would disturb model"),
        ("export model --output absent/m.json", "There is no folder absent"),
        ("export model --output s3a://bucket/m.json", "not on this machine"),
        ("export absent --output m.json", "absent"),
        ("report rows.csv --model model --output rows.csv --overwrite", "would disturb rows.csv"),
        ("report model --output ..", "is a folder"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        main(line.split())


def test_a_bad_flag_exits_with_2(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "rows.csv", "--option", "header"])
    assert "takes NAME=VALUE, but got 'header'" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "form"), [("m.json", "xgboost"), ("m.txt", "lightgbm"), ("m.onnx", "onnx")])
def test_export_goes_by_the_suffix_and_replaces_only_when_asked(booster, name, form):
    booster.export("expected", form)
    Path(name).write_text("mine")
    with pytest.raises(SystemExit, match="already exists"):
        main(["export", "model", "--output", name])
    assert Path(name).read_text() == "mine"
    main(["export", "model", "--output", name, "--overwrite"])
    assert Path(name).read_bytes() == Path("expected").read_bytes()


@pytest.mark.slow
def test_a_report_needs_no_pyspark(booster, folder):
    command = [sys.executable, "-c", WITHOUT_PYSPARK, "report", folder / "model", "--output", folder / "m.html"]
    subprocess.run(command, cwd=ROOT, check=True)
    assert booster.fingerprint() in (folder / "m.html").read_text("utf-8")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def doctor(folder, monkeypatch, capsys):
    """On a machine that has only the programs in bin/, and no GPU libraries."""
    monkeypatch.setenv("PATH", str(folder / "bin"))
    for name in ("JAVA_HOME", "SPARK_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("cupy", "cupy.cuda.nccl", "pylibcudf"):
        monkeypatch.setitem(sys.modules, name, None)
    return lambda: main(["doctor"]) or capsys.readouterr().out


def test_the_doctor_on_a_bare_machine(doctor):
    said = doctor()
    assert "Java        not found" in said and "apt-get install" in said
    assert "nvidia-smi finds none" in said and "cannot run yet" in said and "cupy-cuda" not in said


@pytest.mark.parametrize(("version", "verdict"), [("17.0.2", "Ready to train"), ("1.7.0_80", "cannot run yet")])
def test_the_doctor_reads_the_version_of_java(doctor, folder, version, verdict):
    program(folder / "bin" / "java", "")
    (folder / "release").write_text(f'JAVA_VERSION="{version}"')
    assert f"Java        {version}" in (said := doctor()) and verdict in said


@pytest.mark.parametrize(
    ("versions", "advice"),
    [
        ({"pyspark": "3.5.0"}, "3.5.1 or newer"),
        ({"pyspark": "3.5.6"}, "Java 8 to 17"),
        ({"numba": None}, "install 'numba>="),
        ({"numpy": "1.26.4", "pyarrow": "14.0.2"}, "install 'pyarrow>=18,<26'"),
    ],
)
def test_the_doctor_is_not_content_with(versions, advice, doctor, folder, monkeypatch):
    program(folder / "bin" / "java", "")
    (folder / "release").write_text('JAVA_VERSION="21.0.2"')
    pretend_versions(monkeypatch, **versions)
    monkeypatch.setattr("spark_gbdt.utils.libraries.find_version", lambda module: versions.get(module, "4.0.0"))
    assert advice in (said := doctor()) and "Ready" not in said


@pytest.mark.parametrize(("cuda", "release"), [("12.4", 12), ("13.0", 13)])
def test_the_doctor_names_the_libraries_that_suit_the_driver(doctor, folder, cuda, release):
    cards = "0, Tesla T4, 15360 MiB, 7.5, 580.1\n1, Tesla V100, 16384 MiB, 7.0, 580.1"
    program(folder / "bin" / "nvidia-smi", f'[ $# = 0 ] && echo "| CUDA Version: {cuda} |" || echo "{cards}"')
    said = doctor()
    assert "0: Tesla T4" in said and said.count("need compute capability 7.5") == 1
    assert all(name in said for name in (f"cupy-cuda{release}x", f"nvidia-nccl-cu{release}", f"pylibcudf-cu{release}"))


def test_the_discovery_script_lists_what_nvidia_smi_does(folder):
    def run(**variables):
        variables["PATH"] = f"{folder}/bin:/usr/bin:/bin"
        return subprocess.run(ROOT / "conf" / "find-gpus.sh", env=variables, capture_output=True, text=True)

    program(folder / "bin" / "nvidia-smi", "echo 0; echo 1")
    assert json.loads(run().stdout) == {"name": "gpu", "addresses": ["0", "1"]}
    for visible, places in {"1": "0", "1,2, 3": "012", "GPU-8f,MIG-3c": "01", "1,-1,0": "0", "": "", "*": ""}.items():
        assert json.loads(run(CUDA_VISIBLE_DEVICES=visible).stdout)["addresses"] == list(places)
    program(folder / "bin" / "nvidia-smi", "echo no driver; exit 9")
    assert (failed := run()).returncode and "no driver" in failed.stderr
