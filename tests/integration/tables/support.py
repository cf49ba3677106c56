"""Delta and Iceberg tables for the tests, behind one interface."""

import uuid
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from tests.spark.support import FEATURES, regressor, train_small

COLUMNS = ["id", *FEATURES, "delay"]
SMALL = "--label delay --ignore id --set maxIter=4 --set maxDepth=3 --set device=cpu"
ROW_DELETES = {  # so that a delete leaves the files as they are
    "delta": {"delta.enableDeletionVectors": "true"},
    "iceberg": {"write.delete.mode": "merge-on-read"},
}


@dataclass
class LakeTable:
    spark: Any
    format: str
    name: str

    @classmethod
    def name_new(cls, spark, format, catalog="local"):
        namespace = "default" if format == "delta" else f"{catalog}.db"
        return cls(spark, format, f"{namespace}.t{uuid.uuid4().hex[:8]}")

    def create(self, frame, clauses="", **properties):
        frame.select(COLUMNS).coalesce(1).createOrReplaceTempView("new_rows")
        listed = ", ".join(f"'{key}' = '{value}'" for key, value in (ROW_DELETES[self.format] | properties).items())
        self.sql(f"CREATE TABLE {{}} USING {self.format} {clauses} TBLPROPERTIES ({listed}) AS SELECT * FROM new_rows")
        return self

    def sql(self, statement):
        return self.spark.sql(statement.replace("{}", self.name))

    def read(self):
        return self.spark.table(self.name)

    @property
    def path(self):
        described = self.sql("DESCRIBE EXTENDED {}").collect()
        return next(row[1] for row in described if row[0] == "Location").removeprefix("file:")

    @property
    def argument(self):
        return f"{self.name} --format table"

    @property
    def iceberg(self):
        """Iceberg's own Java object."""
        return self.spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(
            self.spark._jsparkSession, self.name
        )

    @property
    def version(self):
        if self.format == "delta":
            return self.sql("DESCRIBE HISTORY {} LIMIT 1").first().version
        return self.iceberg.currentSnapshot().snapshotId()


def fingerprint_of(rows, first_id=0, features=FEATURES):
    """What `train` gives without the rows before `first_id`."""
    return train_small(rows.filter(pc.field("id") >= first_id), "delay", features).fingerprint()


def fit(frame, **params):
    return regressor(**params).fit(frame)


def list_versions(model):
    return [(source["kind"], source.get("version")) for source in model.lineage["sources"]]


def last_line(printed):
    return printed.out.splitlines()[-1]
