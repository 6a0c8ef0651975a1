"""Describes the public signatures and flags of the megamoe that is imported. Run it on a release to pin that one."""

import argparse
import importlib
import inspect
import json

import megamoe
import torch

MODULES = [
    "megamoe",
    "megamoe.checkpoint",
    "megamoe.compat",
    "megamoe.compat.deep_ep",
    "megamoe.compat.deep_gemm",
    "megamoe.compat.deep_gemm.testing",
    "megamoe.compat.deep_gemm.utils",
    "megamoe.compat.deep_gemm.utils.dist",
    "megamoe.compat.tilelang_ops",
    "megamoe.fused",
    "megamoe.integrations.transformers",
    "megamoe.reference",
    "megamoe.testing",
    "megamoe.unfused",
]
COMMANDS = ["bench", "doctor", "soak"]


def parameters_of(function):
    """As they would be written, so "*" precedes those that take only a keyword."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) and "*" not in words:
            words.append("*")
        words.append(str(each.replace(annotation=each.empty)))
    return words


def public_names(module):
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]


def describe():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in public_names(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters_of(value) if inspect.isfunction(value) else []
            for member, method in inspect.getmembers(value) if inspect.isclass(value) else []:
                function = method.fget if isinstance(method, property) else method
                is_ours = inspect.isfunction(function) and function.__module__.startswith("megamoe")
                if is_ours and (member == "__init__" or not member.startswith("_")):
                    found[f"{path}.{member}"] = parameters_of(function)
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"megamoe.{command}.options").add_arguments(parser)
        flags = ((flag, action) for action in parser._actions for flag in action.option_strings)
        found |= {f"megamoe {command} {flag}": [f"default={action.default!r}"] for flag, action in flags}
    for operator in ("moe", "map_experts"):
        arguments = getattr(torch.ops.megamoe, operator).default._schema.arguments
        words = [each.name + f"={each.default_value!r}" * each.has_default_value() for each in arguments]
        positional = sum(not each.kwarg_only for each in arguments)
        found[f"torch.ops.megamoe.{operator}"] = [*words[:positional], "*", *words[positional:]]
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(words)}" for name, words in describe().items())
    print(f'{{"version": "{megamoe.__version__}", "interface": {{\n' + ",\n".join(lines) + "\n}}")
