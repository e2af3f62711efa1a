"""Runs the benchmark of wide tables for a moment. What is checked is the form of the output, never a time."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks/wide_tables.py"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks ask for the CPUs that they may use")
def test_it_prints_two_costs_and_their_ratio():
    quick = os.environ | {"FEEDLINE_BENCHMARK_QUICK": "1"}
    result = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, env=quick)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^(\w+)(?: +[\d,.]+){3}$", result.stdout, re.MULTILINE) == ["read", "rearranged"]
    assert re.findall(r"^(stacked\w+) .* rows a second$", result.stdout, re.M) == ["stacked_once", "stacked_each_time"]
