"""The layout that docs/architecture.md describes."""

import collections
import re

from harness.program import CHECKOUT

# What each layer may include, besides itself and all that those may.
BELOW = {
    "core": [],
    "kernels": ["core"],
    "comm": ["kernels"],
    "worker": ["comm"],
    "coordinator": ["core"],
    "launch": ["coordinator", "worker"],
    "tools": ["launch"],
    "cli": ["tools"],
}
LAYERS = [*BELOW, "tests"]
MOST_FILES = 26
# Nested types are indented, and a specialization has < after its name.
DEFINITION = re.compile(r"^(?:struct|class|enum class) (\w+)(?: final)?(?: : [^;{]+)? \{", re.MULTILINE)


def files_in(*folders):
    paths = (path for folder in folders for path in (CHECKOUT / folder).rglob("*"))
    return [
        path.relative_to(CHECKOUT) for path in paths if path.is_file() and "__pycache__" not in path.parts
    ]


def reach(layer):
    return {layer}.union(*map(reach, BELOW[layer]))


def test_includes_run_one_way():
    edges = [
        (file, included)
        for file in files_in(*BELOW)
        for included in re.findall(r'^#include "(\w+)/', (CHECKOUT / file).read_text(), re.MULTILINE)
        if included in LAYERS
    ]
    assert {file.parts[0] for file, _ in edges} == set(BELOW)
    assert [(str(file), layer) for file, layer in edges if layer not in reach(file.parts[0])] == []


def test_the_manual_names_every_folder():
    named = set(re.findall(r"`([\w/]+)/`", (CHECKOUT / "docs/architecture.md").read_text()))
    assert {str(file.parent) for file in files_in(*BELOW, "deploy", "proto")} - named == set()
    assert [name for name in named if not (CHECKOUT / name).is_dir()] == []


def test_no_folder_is_crowded():
    counts = collections.Counter(str(file.parent) for file in files_in(*LAYERS))
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_no_two_headers_define_a_type_of_the_same_name():
    """They would link without a word, and then share members such as their destructor."""
    homes = collections.defaultdict(set)
    for header in (path for layer in LAYERS for path in (CHECKOUT / layer).rglob("*.h")):
        text = header.read_text()
        for definition in DEFINITION.finditer(text):
            namespaces = re.findall(r"^namespace ([\w:]+) \{", text[: definition.start()], re.MULTILINE)
            homes["::".join([*namespaces, definition[1]])].add(str(header.relative_to(CHECKOUT)))
    assert homes["gorgon::StepPlan"] == {"core/step.h"}
    assert {name: headers for name, headers in homes.items() if len(headers) > 1} == {}
