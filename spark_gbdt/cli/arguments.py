"""Parses the command line, and builds the job that it describes."""

import argparse
import csv
from collections.abc import Sequence
from typing import Any

from spark_gbdt import __version__
from spark_gbdt.errors import SettingError
from spark_gbdt.jobs.job_file import CHOICES, Job, compose_params, parse_assignment, read_job_file

EXPORT_FORMATS = ("xgboost", "lightgbm", "onnx")  # repeated from `convert`: `doctor` must start without NumPy

_EXAMPLES = """examples:
  spark-gbdt train flights.csv --label late --model late-model
  spark-gbdt score tomorrow.csv --model late-model --output scores.csv
  spark-gbdt train conf/flights.toml --set maxIter=500 --overwrite"""
_COLUMN_FLAGS = {"label": "labelCol", "weight": "weightCol", "query": "queryCol"}
_LIST_FLAGS = {"features": "inputCols", "categorical": "categoricalCols"}
_READING_FLAGS = ("format", "schema", "where", "decimal", "skip_rows", "bad_rows")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`, or the process's arguments if it is None. A usage error raises `SystemExit`."""
    parser = argparse.ArgumentParser(
        prog="spark-gbdt",
        description="Gradient-boosted trees for Spark, on GPUs and CPUs.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"spark-gbdt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_Command)

    def add_command(name: str, summary: str) -> "_Command":
        return commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)

    train = add_command("train", "train a model and save it")
    train.add_job_flags("the rows to train on", "the model")
    train.add_argument("--label", metavar="COLUMN", help="the column to predict")
    train.add_argument("--task", choices=CHOICES["task"], help="by default the label's values decide")
    train.add_name_list("--features", "the feature columns; by default all that have no other part")
    train.add_name_list("--ignore", "columns that are no features")
    train.add_name_list("--categorical", "columns whose numbers are categories")
    train.add_name_list("--numeric", "columns of CSV or JSON that hold amounts, though they look like codes")
    train.add_argument("--weight", metavar="COLUMN", help="the rows' weights")
    train.add_argument("--query", metavar="COLUMN", help="what the rows of one query share, to rank them")
    train.add_input_flags("maxIter=500")

    score = add_command("score", "write rows with a model's predictions")
    score.add_job_flags("the rows to score", "the output")
    score.add_argument("--output", metavar="PATH", help="a folder of Parquet files, or such as scores.csv")
    score.add_argument("--output-format", metavar="NAME", help="any of Spark's, or table; by default by the suffix")
    score.add_pairs("--output-option", "an option of Spark's writer")
    score.add_name_list("--columns", "the columns to write; by default all")
    score.add_input_flags("shapCol=shap")

    evaluate = add_command("evaluate", "print a model's metrics on labelled rows")
    evaluate.add_job_flags("the rows to measure")
    evaluate.add_argument("--label", metavar="COLUMN", help="by default the one that the model was trained with")
    evaluate.add_name_list("--metrics", "such as auc,logloss; by default the usual ones for the objective", "NAMES")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_input_flags("numTreesToUse=20")

    report = add_command("report", "write a page about a model")
    report.add_job_flags("rows to explain, which are optional; without --model, the model", "the page")
    report.add_argument("--output", metavar="FILE", required=True, help="the HTML file")
    report.add_input_flags()

    export = add_command("export", "write a model in another library's format")
    export.add_argument("source", nargs="?", metavar="MODEL", help="the model, or a TOML job file that names it")
    export.add_argument("--model", metavar="PATH", help="the same")
    export.add_argument("--output", metavar="FILE", required=True, help="the file to write")
    export.add_argument(
        "--format", dest="output_format", choices=EXPORT_FORMATS, help="by default by the suffix: .json, .txt or .onnx"
    )
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    export.add_argument("--data", metavar="PATH", help="the training rows, whose rare values the export then lists")
    export.add_argument(
        "--sparse",
        action=argparse.BooleanOptionalAction,
        help="whether XGBoost will score sparse rows; by default, whether the model was trained on some",
    )
    export.add_argument(
        "--manual-steps",
        nargs="+",
        default=[],
        metavar="STEP",
        help="what your scoring code does itself, where the format cannot: codes, offset or link",
    )
    export.add_input_flags(format_flag="--data-format")

    reproduce = add_command("reproduce", "train a saved model again, and say whether it is the same")
    reproduce.add_argument("model", metavar="MODEL", help="a model that `train` has saved")
    reproduce.add_argument("--data", metavar="PATH", help="where the training data is now, if it has moved")
    reproduce.add_argument("--format", metavar="NAME", help="its format, if that differs, such as table for a name")
    reproduce.add_pairs("--option", "an option of Spark's reader that is not recorded, such as a key; repeatable")
    summary = "a Param that leaves the model as it is, such as device=cpu or numWorkers=4; repeatable"
    reproduce.add_argument("--set", metavar="NAME=VALUE", action="append", default=[], help=summary)
    reproduce.add_spark_flags()

    doctor = add_command("doctor", "check this machine or a cluster, and say what to install or change")
    doctor.add_argument("--cluster", action="store_true", help="start Spark and check it; the other flags imply this")
    doctor.add_argument("--path", action="append", default=[], help="a folder to try writing and reading; repeatable")
    summary = "a Param of the trial fit, such as device=cuda or workerPorts=7100-7110; repeatable"
    doctor.add_argument("--set", metavar="NAME=VALUE", action="append", default=[], help=summary)
    doctor.add_spark_flags()

    for subparser in commands.choices.values():
        subparser.add_argument("--verbose", action="store_true", help="show Spark's log, and the traceback of an error")
    return parser.parse_args(argv)


class _Command(argparse.ArgumentParser):
    """The parser of one subcommand, with one-line errors and helpers that add the shared flags."""

    def error(self, message: str) -> Any:
        self.exit(2, f"Error: {message}. See {self.prog} --help.\n")

    def add_job_flags(self, data: str, result: str | None = None) -> None:
        """Add the arguments for the data, job file and model, and `--overwrite` if the command writes a `result`."""
        self.add_argument("source", nargs="?", metavar="DATA", help=f"{data}. Or a TOML job file, which flags override")
        self.add_argument("--data", metavar="PATH", help="the rows, beside a job file")
        self.add_argument("--model", metavar="PATH", help="the model's folder")
        if result:
            self.add_argument("--overwrite", action="store_true", help=f"replace {result} if it exists")

    def add_name_list(self, flag: str, summary: str, metavar: str = "COLUMNS") -> None:
        """Add a repeatable flag that takes comma-separated names."""
        self.add_argument(flag, metavar=metavar, type=_parse_names, action="extend", default=[], help=summary)

    def add_pairs(self, flag: str, summary: str, group: Any = None) -> None:
        """Add a repeatable flag that takes NAME=VALUE."""
        add = (group or self).add_argument
        add(flag, metavar="NAME=VALUE", type=_parse_pair, action="append", default=[], help=summary)

    def add_input_flags(self, example: str | None = None, format_flag: str = "--format") -> None:
        """Add the flags for reading data and starting Spark, and `--set` if there is an `example` for its help."""
        if example:
            summary = f"any Param, such as {example} or device=cuda; repeatable"
            self.add_argument("--set", metavar="NAME=VALUE", action="append", default=[], help=summary)
        group = self.add_argument_group("reading")
        add = group.add_argument
        summary = "any of Spark's, or table for one in its catalog; by default by the suffix"
        add(format_flag, dest="format", metavar="NAME", help=summary)
        self.add_pairs("--option", "an option of Spark's reader; repeatable", group)
        add("--schema", metavar="DDL", help="the columns' names and types, such as 'id long, price double'")
        add("--where", metavar="SQL", help="take only the rows for which this holds")
        add = self.add_argument_group("Delta and Iceberg").add_mutually_exclusive_group().add_argument
        add("--version-as-of", metavar="VERSION", help="read this version, or in Iceberg this snapshot, tag or branch")
        add("--timestamp-as-of", metavar="TIME", help="read the table as it was then, such as '2025-01-31 23:00:00'")
        add = self.add_argument_group("CSV").add_argument
        add("--sep", metavar="TEXT", help="the separator; by default a comma, semicolon, tab or bar, whichever fits")
        add("--encoding", metavar="NAME", help="such as windows-1252 or utf-16; by default UTF-8")
        add("--no-header", action="store_true", help="the first row is data, and the columns are _c0, _c1 and so on")
        add("--skip-rows", metavar="N", type=_parse_count, help="the rows above the header, not counting blank ones")
        summary = "a point or a comma, if the cells leave doubt"
        add("--decimal", choices=CHOICES["decimal"], metavar="MARK", help=summary)
        add("--missing", metavar="TEXT", action="append", default=[], help="a cell that means missing; repeatable")
        add("--date-format", metavar="FORMAT", action="append", default=[], help="such as %%d/%%m/%%Y; repeatable")
        add("--bad-rows", choices=CHOICES["bad_rows"], help="for rows of another width, and doubtful totals")
        self.add_spark_flags()

    def add_spark_flags(self) -> None:
        """Add the flags for starting Spark."""
        group = self.add_argument_group("Spark")
        group.add_argument("--master", metavar="URL", help="by default Spark's own setting, or else local[*]")
        group.add_argument("--properties-file", metavar="FILE", help="Spark properties, such as those in conf/")
        self.add_pairs("--conf", "a Spark property; repeatable", group)


def _parse_names(text: str) -> list[str]:
    """Split comma-separated names. A name that contains a comma goes in double quotes, as in a CSV header."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), []) if name.strip()]


def _parse_pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name:
        raise argparse.ArgumentTypeError(f"takes NAME=VALUE, but got {text!r}")
    return name, value


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a whole number from 0, but got {text!r}")
    return int(text)


def build_job(arguments: argparse.Namespace) -> Job:
    """Build the job from the job file, if any, and the flags, which override it. `build_params` handles the Params."""
    flags, source = vars(arguments), arguments.source
    has_job_file = source is not None and source.lower().endswith(".toml")
    job = read_job_file(source) if has_job_file else Job()
    source = None if has_job_file else source
    job.model = arguments.model or job.model
    job.overwrite |= flags.get("overwrite", False)
    if source and arguments.command in ("report", "export") and not job.model:
        job.model, source = source, None
    if source and (arguments.command == "export" or flags["data"]):
        given = "model" if arguments.command == "export" else "data"
        raise SettingError(f"Both {source} and --{given} name the {given}. A job file's name ends in .toml.")

    data = job.train if arguments.command in ("train", "export") else job.score
    data.path = source or arguments.data or data.path
    for name in _READING_FLAGS:
        setattr(data, name, getattr(data, name) if flags[name] is None else flags[name])
    data.missing += arguments.missing
    data.date_formats += arguments.date_format
    data.ignore += flags.get("ignore", [])
    data.numeric += flags.get("numeric", [])
    options = {"sep": arguments.sep, "encoding": arguments.encoding, "header": "false" if arguments.no_header else None}
    options |= {"versionAsOf": arguments.version_as_of, "timestampAsOf": arguments.timestamp_as_of}
    data.options |= dict(arguments.option) | {name: value for name, value in options.items() if value is not None}
    job.task = flags.get("task") or job.task
    if arguments.command == "score":
        job.output.path = arguments.output or job.output.path
        job.output.format = arguments.output_format or job.output.format
        job.output.options |= dict(arguments.output_option)
        job.output.columns = arguments.columns or job.output.columns
    job.compose_accents()
    return job


def build_params(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the Spark Params that the column flags and `--set` give."""
    flags = vars(arguments)
    params = {param: flags[flag] for flag, param in (_COLUMN_FLAGS | _LIST_FLAGS).items() if flags.get(flag)}
    return compose_params(params | dict(map(parse_assignment, arguments.set)))
