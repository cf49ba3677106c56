"""Checks where a job's scores go, and writes them in a form that their format supports."""

from collections.abc import Iterable

from pyspark.sql import DataFrame, Observation, SparkSession, functions

from spark_gbdt.errors import SettingError
from spark_gbdt.jobs.accents import compose
from spark_gbdt.jobs.catalog import find_short_name, materialize, override_settings, writes_files
from spark_gbdt.jobs.data_source import LAKE_FORMATS, TABLE, DataSource, format_by_name, suffix_of
from spark_gbdt.jobs.lake_tables import require_jars
from spark_gbdt.jobs.outputs.path_tables import open_path_writer
from spark_gbdt.jobs.outputs.tables import TableWriter, open_table_writer
from spark_gbdt.jobs.outputs.text_output import TEXT_FORMATS, TextWriter
from spark_gbdt.spark.lineage.delta import prepare_scans
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.runtime.rapids import switch_off_rapids
from spark_gbdt.spark.schema.columns import Columns, reference
from spark_gbdt.spark.storage.destinations import Destination
from spark_gbdt.spark.storage.replaceable import describe_spark_output
from spark_gbdt.spark.storage.table_folders import TableFolder, find_table, find_table_above


class Output:
    """The destination of a job's scores.

    The constructor raises if writing would replace anything that it should not.
    """

    def __init__(
        self, spark: SparkSession, target: DataSource, path: str, overwrite: bool, inputs: Iterable[str]
    ) -> None:
        self._target, self._path, self._overwrite = target, path, overwrite
        present = None if target.is_table else find_table(spark, path)
        self._format = target.format or (present and present.format) or format_by_name(path) or "parquet"
        if self._format.lower() in LAKE_FORMATS:
            require_jars(spark, self._format.lower())
        self.short_name = find_short_name(spark, self._format)
        self.text_writer = TextWriter(target, self.short_name, path) if self.short_name in TEXT_FORMATS else None
        is_one_file = self.text_writer is not None and self.text_writer.is_one_file
        if not target.format and suffix_of(path) in (".xlsx", ".xls", ".txt"):
            raise SettingError(f"The format of {path} is not clear. End its name in .csv, or pass --output-format.")
        if is_one_file and not path.lower().rstrip("/").endswith(suffix_of(path)):
            raise SettingError("For compressed files, name a folder and pass --output-option compression=gzip.")
        self._table: TableWriter | None = None
        if self.short_name == TABLE:
            self._table = open_table_writer(spark, path, target.options, overwrite, inputs)
            return
        _check_surroundings(spark, path, self.short_name, present)
        if self.short_name in LAKE_FORMATS:
            self._table = open_path_writer(spark, path, self.short_name, target.options, overwrite, inputs)
            return
        suffix = target.normalize_options().get("extension", self.short_name)
        self._destination = Destination(spark, path, describe_spark_output(suffix, is_one_file))
        # A connector may delete whatever is at the path, so it writes in place only where that is known to be safe.
        # Everything else is written to a draft, which then replaces the destination.
        self._is_drafted = writes_files(spark, self._format) or not (
            self._destination.is_empty() or self.short_name == "jdbc"
        )
        (self._destination.check if self._is_drafted else self._destination.check_available)(overwrite, inputs)

    def write(self, scored: DataFrame, model: BoostingModel) -> int | None:
        """Write the scores. Return the number of rows if a Spark file writer counted them, and otherwise None."""
        if self._target.columns:  # these names are in NFC, while the input's names keep their Unicode form
            columns, spelled = Columns.of(scored), {compose(name): name for name in scored.columns}
            fields = [columns.find(spelled.get(name, name), "--columns") for name in self._target.columns]
            scored = scored.select([reference(name) for name in dict.fromkeys(field.name for field in fields)])
        if self._table is not None or not writes_files(scored.sparkSession, self._format):
            scored = prepare_scans(scored)
        if self._table is not None:
            self._table.write(scored)
        elif self._is_drafted:
            counter = Observation() if writes_files(scored.sparkSession, self._format) else None
            scored = scored.observe(counter, functions.count("*").alias("rows")) if counter else scored
            spark = scored.sparkSession
            with override_settings(spark, switch_off_rapids(spark)), self._destination.draft(self._overwrite) as draft:
                if self.text_writer is not None:
                    self.text_writer.write(scored, model, draft)
                else:
                    self._save(scored, draft, "errorifexists")
            return int(counter.get["rows"]) if counter else None
        elif not self._overwrite:
            self._save(scored, self._path, "errorifexists")
        else:  # such as a database
            with materialize(scored) as rows:
                self._save(rows, self._path, "overwrite")
        return None

    def _save(self, scored: DataFrame, path: str, mode: str) -> None:
        scored.write.options(**self._target.options).format(self._format).mode(mode).save(path)


def _check_surroundings(spark: SparkSession, path: str, format: str, present: TableFolder | None) -> None:
    """Raise if the path holds a table of another format, or lies inside a table, as the folder of a partition does."""
    if present and present.format != format:
        raise SettingError(f"{path} is {present}, so it is not overwritten with {format}. Leave out --output-format.")
    if outer := find_table_above(spark, path):
        raise SettingError(f"Writing to {path} would disturb {outer}. Choose another path.")
