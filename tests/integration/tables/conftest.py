import pytest

from tests.integration.tables.support import LakeTable


@pytest.fixture(params=["delta", "iceberg"])
def lake(request, spark, frame):
    return LakeTable.name_new(spark, request.param).create(frame)
