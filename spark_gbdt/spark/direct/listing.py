"""The files of a scan, as Spark has listed and pruned them."""

import re
import zlib
from typing import Any

import pyarrow as pa

from spark_gbdt.spark.direct.refusal import Refusal
from spark_gbdt.spark.direct.scan import File
from spark_gbdt.spark.direct.values import class_name, elements, scalar

_LOCAL = ("org.apache.hadoop.fs.LocalFileSystem", "org.apache.hadoop.hive.ql.io.ProxyLocalFileSystem")
# A folder's statuses come as one text, since each call to the JVM takes a round trip. No path holds a NUL.
_STATUS = re.compile(
    r"FileStatusWithMetadata\(\w+\{path=file:(?P<path>/(?!/).*); isDirectory=false; "
    r"length=(?P<size>\d+); replication=\d+; blocksize=\d+; modification_time=(?P<modified>\d+); .*",
    re.DOTALL,
)


def list_files(node: Any, partition_type: pa.StructType, hadoop_conf: Any) -> list[File]:
    relation = node.relation()
    java_types = [field.dataType() for field in relation.partitionSchema().fields()]
    files: list[File] = []
    for folder in elements(relation.location().listFiles(node.partitionFilters(), node.dataFilters())):
        row, statuses = folder.values(), folder.files()
        partition = tuple(
            scalar(None if row.isNullAt(position) else row.get(position, java_type), partition_type[position].type)
            for position, java_type in enumerate(java_types)
        )
        for position, text in enumerate(filter(None, statuses.mkString("\0").split("\0"))):
            status = _STATUS.fullmatch(text)
            if status is None:
                raise Refusal(f"{statuses.apply(position).getPath().toString()} is not a local or mounted file")
            if not files and (name := class_name(statuses.head().getPath().getFileSystem(hadoop_conf))) not in _LOCAL:
                raise Refusal(f"the files are behind {name}")
            files.append(File(status["path"], int(status["size"]), int(status["modified"]), partition))
    if not files:
        raise Refusal("the scan has no files")
    # Neighbours in the listing often pass or fail a filter together, so they should go to different workers.
    return sorted(files, key=lambda file: zlib.crc32(file.path.encode()))
