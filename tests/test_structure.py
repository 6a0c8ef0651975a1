"""The rules of docs/architecture.md on what may depend on what."""

import ast
import graphlib
import re
from pathlib import Path

from megamoe.formats.table import ENCODINGS

ROOT = Path(__file__).parents[1]
PACKAGE, SOURCES = ROOT / "python/megamoe", ROOT / "csrc"
FOLDERS = """core ptx formats collective router relay training backend device epilogue gemm arch kernels builds nvshmem
    cpu bindings"""


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_module_imports_itself_through_others():
    """Imports within functions, and those for type checking, count too."""
    paths = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                members = {f"{node.module}.{alias.name}" for alias in node.names}
                graph[name] |= {each if each in paths or each == "megamoe._native" else node.module for each in members}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("megamoe.transports.collective") < order.index("megamoe.buffer") < order.index("megamoe")


def test_includes_point_one_way():
    order = FOLDERS.split()
    for path in SOURCES.rglob("*.*"):
        allowed = order[: order.index(path.relative_to(SOURCES).parts[0]) + 1]
        assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= set(allowed), path


def test_only_the_formats_and_the_builds_name_an_encoding():
    """BF16 is also the type of tokens and outputs, `uint4` is CUDA's, and a row of FP8 tokens is no encoding."""
    patterns = [
        {"bf16": 'plain.?bf16|(?-i:"bf16")', "int4": "(?<!u)int4", "row_fp8": "row_fp8(?!tokens)"}.get(name, name)
        for name in ENCODINGS
    ]
    names = re.compile("|".join(patterns).replace("_", ".?"), re.IGNORECASE)
    python = [
        path for folder in ("_runtime", "_call", "_layer", "transports") for path in (PACKAGE / folder).glob("*.py")
    ]
    python += [PACKAGE / f"{name}.py" for name in ("buffer", "fused", "unfused", "module")]
    naming = {path.parent.name for path in (*SOURCES.rglob("*.*"), *python) if names.search(path.read_text())}
    assert naming == {"formats", "builds"}
