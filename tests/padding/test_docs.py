import doctest
import re
from pathlib import Path

from gridsight.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "padding.md"


def test_the_python_examples():
    results = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert results.attempted and not results.failed


def test_the_command_example(capsys):
    ((words, output),) = re.findall(
        r"```console\n\$ gridsight (.*?)\n(.*?)```", PAGE.read_text("utf-8"), re.S
    )
    assert main(words.split()) == 0
    assert capsys.readouterr().out == output
