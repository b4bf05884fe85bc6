"""Reading text, YAML, XML and JSON that came from anywhere: within limits, and with errors that say where."""

import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import yaml

from gridsight.errors import InputError

MEGABYTE = 2**20
MAX_YAML_BYTES = 4 * MEGABYTE
MAX_YAML_VALUES = 250_000  # with every alias expanded
MAX_XML_BYTES = 32 * MEGABYTE
MAX_XML_ELEMENTS = 1_000_000
MAX_JSON_BYTES = 4096 * MEGABYTE
MAX_NESTING = 64

_TOO_DEEP = f"is nested past the limit of {MAX_NESTING} levels. Is it the right file?"
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class FileError(InputError):
    """A file that cannot be used. `line` counts from 1, and is None where the whole file is meant."""

    def __init__(self, file: str | Path, reason: str, line: int | None = None) -> None:
        super().__init__(file, reason, line)
        self.file, self.reason, self.line = str(file), reason, line

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.reason}"


def open_file(path: str | Path, limit: int) -> tuple[int, int]:
    """A descriptor, which the caller closes, and the size of a plain file of at most `limit` bytes."""
    try:
        descriptor = os.open(path, _READ_FLAGS)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise FileError(path, f"cannot be opened ({cause}). Check the path and its permissions.") from None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= limit:
        return descriptor, status.st_size
    os.close(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise FileError(path, "is not a plain file. Check the path.")
    raise FileError(
        path, f"is past the limit of {limit // MEGABYTE:,} MB for its kind. Is it the right file?"
    )


def read_bytes(path: str | Path, limit: int) -> bytes:
    # Descriptors cost half of what file objects do, and a data set has a file for each image.
    descriptor, size = open_file(path, limit)
    try:
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}). Check the disk.") from None
    finally:
        os.close(descriptor)


def decode_lines(data: bytes, path: str | Path) -> list[str]:
    """The lines of UTF-8 text, stripped of the spaces around them."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(path, "is not UTF-8 text. Save it as UTF-8.", line) from None
    return [line.strip() for line in re.split(r"\r\n|\r|\n", text)]


class _TextLoader(yaml.CSafeLoader):
    """Leaves every plain value as the text that was typed; only an empty one is None."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        "": [("tag:yaml.org,2002:null", re.compile(""))],
        "<": [("tag:yaml.org,2002:merge", re.compile("<<$"))],
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} stands twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _ValueLoader(_TextLoader):
    """Numbers and truth values as people mean them: `1e-3` is a float, while `no` and `007` are text."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        **_TextLoader.yaml_implicit_resolvers,
        None: [
            (f"tag:yaml.org,2002:{kind}", re.compile(f"(?:{pattern})$"))
            for kind, pattern in {
                "null": r"~|null|Null|NULL",
                "bool": r"true|True|TRUE|false|False|FALSE",
                "int": r"[-+]?(0|[1-9][0-9]{0,30})",
                "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)"
                r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
            }.items()
        ],
    }


def read_yaml(path: str | Path, as_text: bool = False) -> Any:
    """The plain data in a YAML file. With `as_text`, even `1.10` and `true` stay as they were typed."""
    data = read_bytes(path, MAX_YAML_BYTES)
    try:
        _check_yaml_limits(data, path)
        return yaml.load(data, _TextLoader if as_text else _ValueLoader)
    except yaml.MarkedYAMLError as error:
        reason = (
            f"is not valid YAML: {error.problem}. Indent with spaces, and put text that holds "
            "a colon, a bracket or a backslash in 'single quotes'."
        )
        raise FileError(path, reason, error.problem_mark.line + 1 if error.problem_mark else None) from None
    except yaml.YAMLError:
        raise FileError(path, "is not UTF-8 text. Save it as UTF-8.") from None


def _check_yaml_limits(data: bytes, path: str | Path) -> None:
    """Measure the document from its events, so that nothing is built before it is known to be small."""
    values = 0
    open_nodes: list[list[Any]] = []  # anchor, values before it, deepest level within it
    anchored: dict[str | None, tuple[int, int]] = {}  # values and levels that an alias stands for
    for event in yaml.parse(data, yaml.CSafeLoader):
        depth = len(open_nodes)
        line = event.start_mark.line + 1 if event.start_mark else None
        if (tag := getattr(event, "tag", None) or "!") not in ("!", "tag:yaml.org,2002:str"):
            raise FileError(path, f"holds the tag {tag[:80]!r}. Remove it: only plain data is read.", line)
        if isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = (MAX_YAML_VALUES, 0)  # an alias inside its own anchor never ends
            depth += 1
            open_nodes.append([event.anchor, values, depth])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = open_nodes.pop()
            anchored[anchor] = (values - before, depth - len(open_nodes))
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchored.get(event.anchor, (1, 0))
            values += size
            depth += levels
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 64  # or aliases could repeat one long text without bound
            anchored[event.anchor] = (size, 0)
            values += size
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if depth > MAX_NESTING:
            raise FileError(path, _TOO_DEEP, line)
        if values > MAX_YAML_VALUES:
            reason = f"expands past the limit of {MAX_YAML_VALUES:,} values. Is it the right file?"
            raise FileError(path, reason, line)


def read_xml(path: str | Path) -> tuple[Element, dict[Element, int]]:
    """The root element, with tags in lower case, and each element's line. Entities are refused."""
    # Templates leave blank lines before the declaration. Moved behind it, they keep the line numbers.
    data = re.sub(rb"\A(\s+)(<\?xml[^>]*>)", rb"\2\1", read_bytes(path, MAX_XML_BYTES), count=1)
    parser, builder = expat.ParserCreate(), TreeBuilder()
    lines: dict[Element, int] = {}
    depth = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_NESTING:
            raise FileError(path, _TOO_DEEP, parser.CurrentLineNumber)
        if len(lines) == MAX_XML_ELEMENTS:
            raise FileError(
                path, f"is past the limit of {MAX_XML_ELEMENTS:,} elements. Is it the right file?"
            )
        lines[builder.start(tag.lower(), attributes)] = parser.CurrentLineNumber

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.lower())

    def refuse(*_: object) -> None:
        reason = "declares entities or attributes, which are never expanded. Remove its DOCTYPE."
        raise FileError(path, reason, parser.CurrentLineNumber)

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    try:
        parser.Parse(data, True)
    except FileError:
        raise
    except expat.ExpatError as error:
        reason = f"is not valid XML: {expat.ErrorString(error.code)}. Repair it, and save it as UTF-8."
        raise FileError(path, reason, error.lineno) from None
    except (ValueError, LookupError):
        raise FileError(path, "declares an encoding that cannot be read. Save it as UTF-8.", 1) from None
    finally:
        # The handlers refer to the parser, and that cycle would keep each file's tree alive.
        parser.StartElementHandler = parser.EntityDeclHandler = parser.AttlistDeclHandler = None
    return builder.close(), lines


def read_json(path: str | Path, shrink: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """The data in a JSON file. `shrink` replaces each object as soon as it is read, to save memory."""
    data = read_bytes(path, MAX_JSON_BYTES)
    try:
        text = data.decode("utf-8-sig")
        del data
        return json.loads(text, object_hook=shrink)
    except json.JSONDecodeError as error:
        reason = f"is not valid JSON: {error.msg}, at column {error.colno}. Repair it, or export it again."
        raise FileError(path, reason, error.lineno) from None
    except UnicodeDecodeError:
        raise FileError(path, "is not UTF-8 text. Save it as UTF-8.") from None
    except (RecursionError, ValueError):
        raise FileError(path, "holds nesting or a number too large to read. Is it the right file?") from None
