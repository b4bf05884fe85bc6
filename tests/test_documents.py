import os
import pickle

import pytest

from gridsight import documents
from gridsight.documents import FileError, read_bytes, read_json, read_xml, read_yaml


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_yaml_values_mean_what_people_type(saved):
    path = saved(
        "\ufeffa: [1e-3, 5E+2, .5, 1., -3, 0, True, false, null, None, no, on, 007, 1:30, 2024-01-02]\r\nb:"
    )
    values = read_yaml(path)
    assert values["a"][:9] == [0.001, 500.0, 0.5, 1.0, -3, 0, True, False, None]
    assert [type(value) for value in values["a"][:6]] == [float] * 4 + [int] * 2
    assert values["a"][9:] == ["None", "no", "on", "007", "1:30", "2024-01-02"]
    assert values["b"] is None


def test_yaml_as_text_and_merges(saved):
    assert read_yaml(saved("[1.10, true, null]"), as_text=True) == ["1.10", "true", "null"]
    assert read_yaml(saved("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"))["b"] == {"x": 1, "y": 3}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(40))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100))


@pytest.mark.parametrize(
    ("text", "words", "line"),
    [
        ("a: 1\nb: [1\nc: 2", "not valid YAML", 3),
        ("a:\n\t- 1", "Indent with spaces", 2),
        ('a: "C:\\Users\\me"', "single quotes", 1),
        ("a: 1\nb: 2\na: 3", "'a' stands twice", 3),
        ("a: 1\nb: !!python/object/apply:os.getcwd []", "only plain data", 2),
        ("[" * 65 + "]" * 65, "64 levels", 1),
        ("[" * 1_000_000, "nest", 1),
        (CHAIN, "64 levels", 64),
        (LAUGHS, "250,000 values", 11),
        ("&a [*a]", "250,000 values", 1),
        (f"- &a {'x' * 64_000}\n- [{'*a, ' * 300}]", "250,000 values", 2),
        (b"a: caf\xe9", "UTF-8", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml(saved, text, words, line):
    with pytest.raises(FileError, match=words) as caught:
        read_yaml(saved(text))
    assert caught.value.line == line


def test_xml_lines_case_and_encoding(saved):
    text = '<?xml version="1.0" encoding="latin-1"?>\n<A>\n<B>caf\xe9 &amp; tea</B></A>'
    root, lines = read_xml(saved(text.encode("latin-1")))
    assert (root.tag, root.findtext("b"), lines[root[0]]) == ("a", "café & tea", 3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE a [<!ENTITY x "y">]><a>&x;</a>', "entities"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "other.txt">]><a>&x;</a>', "entities"),
        ('<!DOCTYPE a [<!ATTLIST a b CDATA "c">]><a/>', "attributes"),
        ("<a>" * 100_000, "64 levels"),
        ("<a>" + "<b/>" * 1000 + "</a>", "1,000 elements"),
        ("<a>\n<b></a>", ":2: is not valid XML"),
        ('<?xml version="1.0" encoding="nonsense"?><a/>', "encoding"),
        ("", "not valid XML"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_xml(saved, monkeypatch, text, words):
    monkeypatch.setattr(documents, "MAX_XML_ELEMENTS", 1000)
    with pytest.raises(FileError, match=words):
        read_xml(saved(text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"a": }', ":2: is not valid JSON"),
        ("[" * 500_000, "nesting"),
        ("9" * 5000, "number"),
        (b"\xff", "UTF-8"),
    ],
    ids=range(4),
)
def test_bad_json(saved, text, words):
    with pytest.raises(FileError, match=words):
        read_json(saved(text))


@pytest.mark.parametrize(("read", "megabytes"), [(read_yaml, 4), (read_xml, 32), (read_json, 4096)])
def test_size_limits(saved, read, megabytes):
    path = saved("")
    os.truncate(path, megabytes * 2**20 + 1)
    with pytest.raises(FileError, match=f"limit of {megabytes:,} MB"):
        read(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_and_folders_are_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        with pytest.raises(FileError, match="not a plain file"):
            read_bytes(path, 100)


def test_the_error_crosses_processes():
    assert str(pickle.loads(pickle.dumps(FileError("a.txt", "is odd.", 3)))) == "a.txt:3: is odd."
