"""Two types of one name link without a word, and then share members such as their destructor."""

import collections
import re

from harness.program import CHECKOUT

LAYERS = ["cli", "comm", "coordinator", "core", "kernels", "tests", "worker"]
# Nested types are indented, and a specialization has < after its name.
DEFINITION = re.compile(r"^(?:struct|class|enum class) (\w+)(?: final)?(?: : [^;{]+)? \{", re.MULTILINE)


def test_no_two_headers_define_a_type_of_the_same_name():
    homes = collections.defaultdict(set)
    for header in (path for layer in LAYERS for path in (CHECKOUT / layer).rglob("*.h")):
        text = header.read_text()
        for definition in DEFINITION.finditer(text):
            namespaces = re.findall(r"^namespace ([\w:]+) \{", text[: definition.start()], re.MULTILINE)
            homes["::".join([*namespaces, definition[1]])].add(str(header.relative_to(CHECKOUT)))
    assert homes["gorgon::StepPlan"] == {"core/step.h"}
    assert {name: headers for name, headers in homes.items() if len(headers) > 1} == {}
