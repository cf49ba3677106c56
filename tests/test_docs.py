import re
from pathlib import Path

import pytest

from spark_gbdt.settings import Settings, camel_case, specs

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", specs(Settings))
def test_every_setting_is_documented_with_its_default(name):
    default = specs(Settings)[name].default
    shown = "none" if default is None else f"{default:,.9g}" if type(default) in (int, float) else f"`{default}`"
    assert f"| `{name}` | `{camel_case(name)}` | {shown} |" in (ROOT / "docs/settings.md").read_text("utf-8")


def test_the_examples_without_spark_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert names["loaded"].fingerprint() == names["booster"].fingerprint()
