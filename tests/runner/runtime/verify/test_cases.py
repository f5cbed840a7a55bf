import numpy as np

from runner.core.interface.signature import IndexRange, TensorSpec
from runner.runtime.verify.cases import random_case


def randomized(name, array, indexes=None):
    (result,) = random_case([TensorSpec(name, array.shape, array.dtype.name, indexes)], [array], seed=1)
    assert (result.shape, result.dtype) == (array.shape, array.dtype)
    return result


def test_floats_are_new_but_stay_in_the_examples_range():
    example = np.linspace(0.1, 0.9, 200, dtype=np.float32)
    result = randomized("x", example)
    assert example.min() <= result.min() < result.max() <= example.max()
    assert (result != example).mean() > 0.9
    assert len(set(randomized("x", np.ones(9, np.float32)))) == 9


def test_token_ids_are_new_and_inside_the_vocabulary():
    assert set(randomized("ids", np.zeros(200, np.int64), IndexRange(0, 5))) == set(range(5))


def test_a_mask_is_padded_and_other_integers_are_kept():
    assert randomized("attention_mask", np.ones((1, 8), np.int64)).tolist() == [[1] * 6 + [0] * 2]
    assert randomized("key_padding_mask", np.zeros(4, bool)).tolist() == [False, False, False, True]
    assert randomized("lengths", np.array([3, 5])).tolist() == [3, 5]
