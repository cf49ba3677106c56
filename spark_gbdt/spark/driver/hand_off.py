"""Has Spark compute a DataFrame's rows, and hands them to the workers.

The Java class `HandOff` leaves them as Arrow blocks on the executors that computed them, where the workers map them.
A session that cannot use the jar shuffles them instead.
"""

import base64
import math
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, types

from spark_gbdt.features.roles import Roles
from spark_gbdt.spark.driver.gathering.demand import Demand, Sizing
from spark_gbdt.spark.driver.shuffle import repartition_to_workers
from spark_gbdt.spark.driver.supervision import run_cancellably
from spark_gbdt.spark.runtime.jar import JarUnavailable, java_class, load_jar
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, is_connect
from spark_gbdt.spark.schema.columns import VECTOR_TYPES, arrow_type

_CONNECT_FORMAT = "sparkgbdt.handoff.ConnectSource"
_DIGITS_IN_DOUBLE = 15
_TEXT = (types.StringType, types.CharType, types.VarcharType)
_TIMES = (types.DateType, types.TimestampType, types.TimestampNTZType)
_WRITABLE = (types.NumericType, types.BooleanType, types.NullType, *_TEXT, *_TIMES, *VECTOR_TYPES)
_MISFITS = (
    # A private class of this Spark is not as the jar expects.
    r"\b(?:NoSuchMethod|NoSuchField|NoClassDefFound|IncompatibleClassChange|AbstractMethod|IllegalAccess)Error\b.*"
    r"(?=\n\s+at sparkgbdt\.)",
    r"ClassNotFoundException: sparkgbdt\.\S+",  # an executor has not been given the jar
    rf"\A.*{re.escape(_CONNECT_FORMAT)}.*",  # a server does not find the format, or does not allow it
)


@dataclass(frozen=True)
class Placement:
    """The workers that are to get the rows."""

    workers: int
    executors: int
    start_seconds: float  # how long a Connect server keeps the rows if no worker starts
    sizing: Sizing | None = None  # if the workers are to be gathered. A shuffle still goes to `workers`

    @property
    def workers_each(self) -> int:
        """Return the most workers that one executor should run."""
        return math.ceil(self.workers / self.executors)


Place = Callable[[], Placement]
_Listing = tuple[DataFrame, Sizing | None]


@dataclass(frozen=True)
class HandOff:
    """The input of the workers' stage, with one partition for each task."""

    shards: DataFrame
    seconds: float | None = None  # the time in which Spark computed and stored the blocks
    shuffle_reason: str | None = None  # if the rows are shuffled instead, why
    demand: Demand | None = None  # if the workers are to be gathered


@contextmanager
def hand_off(frame: DataFrame, names: Sequence[str], roles: Roles, place: Place) -> Iterator[HandOff]:
    """Yield the hand-off of a frame whose columns the workers know as `names`. Leaving the block deletes the rows.

    `place` is called as late as possible, since executors may come and go while the rows are computed.
    """
    with ExitStack() as cleanup:
        started = time.perf_counter()
        try:
            shards, sizing = _write_blocks(frame, describe_blocks(frame.schema, names, roles), place, cleanup)
        except JarUnavailable as reason:
            handed = HandOff(repartition_to_workers(frame, place().workers), shuffle_reason=str(reason))
        else:
            size = shards.schema["size"].metadata if sizing else {}
            demand = sizing.make_demand(size["bytes"], size["tasks"]) if sizing else None
            handed = HandOff(shards, time.perf_counter() - started, demand=demand)
        yield handed


def describe_blocks(schema: types.StructType, names: Sequence[str], roles: Roles) -> pa.Schema:
    """Return the Arrow schema of the blocks.

    Strings that serve only as features are dictionaries. Short decimals that serve only as numeric features are
    doubles, which the workers would make of them anyway, and which take half the space.
    """
    fields, targets = [], set(roles.targets)
    exact = targets.union(roles.categorical)
    for name, field in zip(names, schema, strict=True):
        if not _is_writable(field.dataType):  # an array of labels, which the workers will refuse
            raise JarUnavailable(f"the jar does not write the type {field.dataType.simpleString()}")
        if isinstance(field.dataType, _TEXT) and name not in targets:
            fields.append((name, pa.dictionary(pa.int32(), pa.string())))
        else:
            fields.append(
                (name, pa.float64() if _fits_double(field.dataType) and name not in exact else arrow_type(field))
            )
    return pa.schema(fields)


def _fits_double(dtype: types.DataType) -> bool:
    return isinstance(dtype, types.DecimalType) and 0 <= dtype.scale <= dtype.precision <= _DIGITS_IN_DOUBLE


def _name_form(given: types.DataType, stored: pa.DataType) -> str:
    """Return the letter by which `HandOff` knows how to store a column."""
    if pa.types.is_dictionary(stored):
        return "d"
    return "q" if isinstance(given, types.DecimalType) and stored == pa.float64() else "p"


def _is_writable(dtype: types.DataType) -> bool:
    return _is_writable(dtype.elementType) if isinstance(dtype, types.ArrayType) else isinstance(dtype, _WRITABLE)


def _write_blocks(frame: DataFrame, schema: pa.Schema, place: Place, cleanup: ExitStack) -> _Listing:
    """Run the job that writes the blocks, and return the frame that lists them, with its sizing."""
    serialized = base64.b64encode(schema.serialize()).decode()
    forms = "".join(map(_name_form, (field.dataType for field in frame.schema), schema.types))
    write = _write_over_connect if is_connect(frame.sparkSession) else _write_in_jvm
    try:
        return write(frame, serialized, forms, place, cleanup)
    except SPARK_ERRORS as error:
        if misfit := re.search("|".join(_MISFITS), str(error)):
            raise JarUnavailable(f"the package's jar does not work with this Spark: {misfit[0]}") from None
        raise


def _write_in_jvm(frame: DataFrame, schema: str, forms: str, place: Place, cleanup: ExitStack) -> _Listing:
    spark = frame.sparkSession
    blocks = java_class(spark, "handoff.HandOff")(frame._jdf, schema, forms)

    @cleanup.callback
    def delete() -> None:
        with suppress(*SPARK_ERRORS):  # the application may have ended, and taken the blocks along
            blocks.close()

    run_cancellably(frame, blocks.write)
    placement = place()
    if sizing := placement.sizing:
        return DataFrame(blocks.offer(sizing.slots, sizing.fewest, sizing.most, sizing.bytes_each), spark), sizing
    return DataFrame(blocks.divide(placement.workers, placement.workers_each), spark), None


def _write_over_connect(frame: DataFrame, schema: str, forms: str, place: Place, cleanup: ExitStack) -> _Listing:
    """The server deletes these blocks by itself, when the workers' stage ends."""
    spark, placement, view = frame.sparkSession, place(), f"spark_gbdt_{uuid.uuid4().hex}"
    load_jar(spark)

    @cleanup.callback
    def drop_view() -> None:
        with suppress(*SPARK_ERRORS):  # the session may have ended
            spark.catalog.dropTempView(view)

    writer = frame.write.format(_CONNECT_FORMAT).options(
        view=view,
        arrowSchema=schema,
        forms=forms,
        workers=placement.workers,
        workersEach=placement.workers_each,
        startSeconds=math.ceil(placement.start_seconds),
    )
    if sizing := placement.sizing:
        writer = writer.options(slots=sizing.slots, fewest=sizing.fewest, most=sizing.most, bytesEach=sizing.bytes_each)
    run_cancellably(frame, writer.save)
    return spark.table(view), sizing
