"""Lengths of time as people and Slurm write them."""

import re

UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def seconds_in(text: str) -> float | None:
    text = text.strip().lower()
    if match := re.fullmatch(r"(\d+\.?\d*) *(s|m|min|h|d)?", text):
        return float(match[1]) * UNITS[match[2] or "s"]
    if match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text):
        return float(
            sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
        )
    return None
