"""Makes a model a temporary function of a session, which Spark evaluates in the JVM.

Registry.java is the other end. The model becomes a broadcast that lives as long as a function or a plan uses it.
"""

import base64
import hashlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from pyspark.sql import Column, SparkSession, functions

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.spark.runtime.jar import JarUnavailable, java_class, load_jar
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line, is_connect
from spark_gbdt.spark.scoring.messages import Signature, write_model, write_signature

_PART_BYTES = 4 << 20  # of one request. Py4J and gRPC copy it several times

# By Connect session: the functions of `transform` that no DataFrame of this client uses any longer.
_unused: weakref.WeakKeyDictionary[SparkSession, SimpleQueue[str]] = weakref.WeakKeyDictionary()
_checked: weakref.WeakSet[SparkSession] = weakref.WeakSet()


class _FunctionUser:
    """Is held by the Connect expressions that call one function, so that it is collected with the last of them."""


def check_session(spark: SparkSession) -> None:
    """Raise JarUnavailable unless the session can define such functions. A vendor's Spark may differ or refuse."""
    load_jar(spark)
    if spark not in _checked:
        try:
            answer = _send(spark, "check")
        except SPARK_ERRORS as error:
            answer = first_line(error)
        if answer != "done":
            raise JarUnavailable(f"the package's jar does not work with this Spark: {answer}")
        _checked.add(spark)


def define_function(
    spark: SparkSession, name: str, contents: ModelContents, rounds: int | None, signature: Signature, output: str
) -> None:
    """Define or replace the function `name`, and upload the model unless the driver has it. See CallBuilder.java."""
    model, head = write_model(contents, rounds), write_signature(contents, signature)
    digest, upload = hashlib.sha256(model).hexdigest(), uuid.uuid4().hex
    request = {"name": _to_text(name.encode()), "signature": _to_text(head), "output": output, "upload": upload}
    request |= {"model": digest, "digest": digest + hashlib.sha256(head).hexdigest()}
    if _send(spark, "define", **request) == "upload":
        for index, start in enumerate(range(0, len(model), _PART_BYTES)):
            _send(spark, "upload", upload=upload, index=str(index), part=_to_text(model[start : start + _PART_BYTES]))
        _send(spark, "define", **request)


@contextmanager
def open_function(
    spark: SparkSession, contents: ModelContents, rounds: int | None, signature: Signature
) -> Iterator[Callable[[str, Sequence[str]], Column]]:
    """Yield a function from an output's name and its columns to that output. Use its results within the block.

    A classic DataFrame is resolved at once, and then holds the model itself. Over Connect it is resolved for each
    action, so the session keeps the function until the client's expressions are gone.
    """
    name, user = f"gbdt_{uuid.uuid4().hex}", _FunctionUser()
    define_function(spark, name, contents, rounds, signature, output="")

    def call(output: str, columns: Sequence[str]) -> Column:
        column = functions.call_function(name, functions.lit(output), *columns)
        if is_connect(spark):
            column._expr._gbdt_function = user  # type: ignore[attr-defined]
        return column

    try:
        yield call
    finally:
        unused = _unused.setdefault(spark, SimpleQueue())
        if is_connect(spark):
            weakref.finalize(user, unused.put, name)  # a finalizer may run in any thread, so it sends nothing
        else:
            unused.put(name)
        if names := list(_take_all(unused)):
            _send(spark, "drop", names=",".join(names))


def _take_all(queue: SimpleQueue[str]) -> Iterator[str]:
    with suppress(Empty):
        while True:
            yield queue.get_nowait()


def _send(spark: SparkSession, action: str, **request: Any) -> str:
    """Send one request to the driver, and return its answer."""
    request["action"] = action
    if is_connect(spark):
        return spark.read.format("sparkgbdt.scoring.sql.ConnectRequests").options(**request).load().columns[0]
    return str(java_class(spark, "scoring.sql.Registry").serve(spark._jsparkSession, request))


def _to_text(content: bytes) -> str:
    return base64.b64encode(content).decode()
