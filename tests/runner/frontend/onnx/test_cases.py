"""Runs a seeded sample of the ONNX project's node cases. scripts/onnx_cases.py runs them all."""

import dataclasses
import random

import pytest

from scripts import onnx_cases

SAMPLE = 25


@pytest.fixture(scope="module")
def cases():
    return [case for case in onnx_cases.all_cases() if onnx_cases.is_in_scope(case)]


@pytest.mark.thorough
def test_a_sample_passes_or_is_refused(cases):
    results = [onnx_cases.run(case) for case in random.Random(0).sample(cases, SAMPLE)]
    failures = [result for result in results if result.outcome != onnx_cases.PASS]
    assert len(failures) <= SAMPLE // 10, failures
    assert all(result.outcome in (onnx_cases.REFUSED, onnx_cases.WRONG) for result in failures), failures


@pytest.mark.parametrize("name", ["test_top_k_same_values_2d", "test_reshape_allowzero_reordered"])
@pytest.mark.thorough
def test_newer_cases_that_iree_fails_as_written(name):
    (case,) = (case for case in onnx_cases.all_cases() if case.name == name)
    assert onnx_cases.run(case) == onnx_cases.Result(name, onnx_cases.PASS)


def test_a_wrong_answer_is_counted(cases):
    case = next(case for case in cases if case.name == "test_abs")
    inputs, (output,) = case.data_sets[0]
    altered = dataclasses.replace(case, data_sets=[(inputs, [output * 1.01])])
    assert onnx_cases.run(altered).outcome == onnx_cases.WRONG_YET_VERIFIED
