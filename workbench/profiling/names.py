"""Kernel and API names: short forms, and what kind of work a name stands for."""

import re

API_NAME = re.compile(r"cuda[A-Z]\w*|cu[A-Z]\w*")
_NAMESPACE = re.compile(r"\(anonymous namespace\)::|<unnamed>::|\b\w++::")
_COPY = re.compile(r"(?:\[[\w ]{0,20}[mM]emcpy|Memcpy\b)(?: ([A-Z])[a-z]{0,8}?-?to-?([A-Z]))?")


def short_name(name: str, width: int = 80) -> str:
    """Without return type, namespaces and arguments. Templates stay: they tell kernels apart."""
    name = _NAMESPACE.sub("", name.removeprefix("void "))
    depth = 0
    for at, letter in enumerate(name[: width + 1]):
        depth += (letter == "<") - (letter == ">")
        if letter == "(" and not depth and at and name[at - 1] != " ":
            return name[:at]
    return name if len(name) <= width else name[: width - 1] + "…"


def base_name(name: str) -> str:
    """What all tools' spellings share: a kernel's bare name, "memcpy HtoD" or "memset"."""
    if copy := _COPY.match(name):
        return f"memcpy {copy[1]}to{copy[2]}" if copy[1] else "memcpy"
    if re.match(r"\[(CUDA )?memset|Memset ", name):
        return "memset"
    return short_name(name, len(name)).partition("<")[0].rstrip(".…")
