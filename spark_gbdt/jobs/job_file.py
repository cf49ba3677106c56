"""Defines a training and scoring job, and reads one from a TOML file. This module does not need Spark."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spark_gbdt.errors import SettingError, suggestion
from spark_gbdt.jobs.accents import compose_all, find_path
from spark_gbdt.jobs.data_source import DataSource

CHOICES = {
    "task": ("classification", "regression", "ranking"),
    "decimal": (".", ","),
    "bad_rows": ("fail", "drop", "keep"),
}

_PATH_PARAMS = ("initialModel", "checkpointDir")
_COMPOSED_KEYS = ("columns", "where", "ignore", "numeric", "missing", "date_formats")
_STORAGE_KEYS = {"path": str, "format": str, "options": dict}
_INPUT_KEYS = _STORAGE_KEYS | {"schema": str, "where": str, "decimal": str, "skip_rows": int, "bad_rows": str}
_INPUT_KEYS |= {"missing": list, "date_formats": list}
_TABLE_KEYS: dict[str, dict[str, type]] = {
    "train": _INPUT_KEYS | {"ignore": list, "numeric": list},
    "score": _INPUT_KEYS,
    "output": _STORAGE_KEYS | {"columns": list},
}
_TOP_KEYS = {"task": str, "model": str, "overwrite": bool, "params": dict} | dict.fromkeys(_TABLE_KEYS, dict)
_TYPE_NAMES = {str: "a string", int: "a whole number from 0", bool: "true or false", dict: "a table", list: "a list"}


@dataclass
class Job:
    """A job's task, model path, training Params, inputs and output, from a job file or the command line."""

    task: str | None = None
    model: str | None = None
    overwrite: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    train: DataSource = field(default_factory=DataSource)
    score: DataSource = field(default_factory=DataSource)
    output: DataSource = field(default_factory=DataSource)

    def compose_accents(self) -> None:
        """Normalize names and values to NFC, like the data, and paths to the Unicode form that exists locally."""
        self.params, self.model = compose_params(self.params), self.model and find_path(self.model)
        for source in (self.train, self.score, self.output):
            source.path = source.path and find_path(source.path)
            for key in _COMPOSED_KEYS:
                setattr(source, key, compose_all(getattr(source, key)))

    def require_model(self) -> str:
        """Return the model's path, or raise `SettingError` if it is not set."""
        return _require(self.model, "--model PATH", "model")

    def require_output(self) -> str:
        """Return the output's path, or raise `SettingError` if it is not set."""
        return _require(self.output.path, "--output PATH", "output.path")

    def require_data(self, table: str) -> DataSource:
        """Return the "train" or "score" source. It must have a path or, like JDBC, at least a format."""
        data: DataSource = getattr(self, table)
        _require(data.path or data.format, "the data's path", f"{table}.path")
        return data


def compose_params(params: dict[str, Any]) -> dict[str, Any]:
    """Normalize the names and labels in the Params to NFC, like the data, and paths to the form that exists."""
    return {
        name: find_path(value) if name in _PATH_PARAMS and isinstance(value, str) else compose_all(value)
        for name, value in params.items()
    }


def _require(value: str | None, argument: str, key: str) -> str:
    if not value:
        raise SettingError(f"Pass {argument}, or set {key} in a job file.")
    return value


def read_job_file(path: str | Path) -> Job:
    """Read and validate a TOML job file. Raise `SettingError` for any problem with it."""
    try:
        text = Path(path).read_text("utf-8-sig")
        return parse_job(tomllib.loads(text))
    except OSError as error:
        raise SettingError(f"Cannot read the job file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingError(f"The job file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))  # quote the line to reveal a no-break space or a curly quote
        shown = " The line is " + ascii(text.split("\n")[int(number[1]) - 1][:100]) + "." if number else ""
        raise SettingError(f"The job file {path} is not valid TOML: {error}.{shown}") from None
    except SettingError as error:
        raise SettingError(f"In the job file {path}: {error}") from None


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `NAME=VALUE`. The value is TOML where it reads as TOML, and text otherwise."""
    name, equals, text = assignment.partition("=")
    name = name.strip()
    if not equals or not name:
        raise SettingError(f"--set takes NAME=VALUE, such as maxIter=200, but got {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return name, text
    return name, text if name.endswith("Col") and not isinstance(value, str) else value  # a column may be called 2020


def parse_job(document: dict[str, Any]) -> Job:
    """Validate the tables of a job file, and return their job."""
    _check_keys(document, _TOP_KEYS, prefix="")
    tables: dict[str, Any] = {name: _parse_source(name, document[name]) for name in _TABLE_KEYS if name in document}
    return Job(**(document | tables))


def _parse_source(name: str, table: dict[str, Any]) -> DataSource:
    _check_keys(table, _TABLE_KEYS[name], prefix=f"{name}.")
    for option, value in table.get("options", {}).items():
        if not isinstance(value, str | bool | int | float):
            raise SettingError(
                f"{name}.options.{option} must be a string, number or boolean, but is {value!r}. "
                "Put a name with a dot in quotes."
            )
    if "columns" in table and not (table["columns"] and all(isinstance(item, str) for item in table["columns"])):
        raise SettingError(f"{name}.columns must list column names, but is {table['columns']!r}.")
    for key, value in table.items():
        if isinstance(value, list) and not all(isinstance(item, str) for item in value):
            raise SettingError(f"{name}.{key} must list strings, but is {value!r}.")
    return DataSource(**table)


def _check_keys(table: dict[str, Any], known: dict[str, type], prefix: str) -> None:
    """Validate a TOML table's keys, types and choices, and lower-case the choices in place."""
    for key, value in table.items():
        if key not in known:
            hint = suggestion(key, known) or f" The keys here are {', '.join(known)}."
            raise SettingError(f"Unknown key {prefix + key!r}.{hint}")
        if type(value) is not known[key] or (isinstance(value, int) and value < 0):
            raise SettingError(f"{prefix + key} must be {_TYPE_NAMES[known[key]]}, but is {value!r}.")
        if key in CHOICES:
            table[key] = str(value).lower()
        if key in CHOICES and table[key] not in CHOICES[key]:
            raise SettingError(f"{prefix + key} must be {' or '.join(map(repr, CHOICES[key]))}, but is {value!r}.")
