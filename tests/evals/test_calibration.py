from itertools import product

import pytest

from surecall.evals.calibration import (
    CoveragePoint,
    compute_auroc,
    compute_calibration_error,
    compute_coverage_curve,
)


@pytest.mark.parametrize("count", range(5))
def test_auroc_is_the_fraction_of_correctly_ordered_pairs(count):
    for outcomes in product(product([0.0, 0.5, 1.0], [False, True]), repeat=count):
        pair_scores = [
            (correct > incorrect) + (correct == incorrect) / 2
            for (correct, is_correct), (incorrect, is_other_correct) in product(outcomes, outcomes)
            if is_correct and not is_other_correct
        ]
        assert compute_auroc(outcomes) == (sum(pair_scores) / len(pair_scores) if pair_scores else None)


def test_calibration_error_weights_each_bin_by_its_size():
    # The last bin includes 1.0: its mean confidence is 0.95 and its accuracy is 2/3.
    outcomes = [(1.0, False), (0.95, True), (0.9, True), (0.2, True)]
    assert compute_calibration_error(outcomes) == pytest.approx(0.75 * (0.95 - 2 / 3) + 0.25 * 0.8)
    assert compute_calibration_error([(0.5, True), (0.5, False)]) == 0
    assert compute_calibration_error([]) is None


def test_coverage_curve_has_one_point_for_tied_confidences():
    assert compute_coverage_curve([(0.6, False), (0.9, True), (0.6, True), (0.1, False)]) == [
        CoveragePoint(threshold=0.9, coverage=0.25, accuracy=1.0, count=1),
        CoveragePoint(threshold=0.6, coverage=0.75, accuracy=2 / 3, count=3),
        CoveragePoint(threshold=0.1, coverage=1.0, accuracy=0.5, count=4),
    ]
    assert compute_coverage_curve([]) == []
