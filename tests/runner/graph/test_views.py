import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.graph.views import View


@settings(max_examples=300)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_a_reshape_is_a_view_just_where_pytorchs_is(data, sizes):
    buffer = torch.arange(torch.Size(sizes).numel())
    order = data.draw(st.permutations(range(len(sizes))))
    view = View.dense(tuple(sizes)).permute(order)
    view = view.broadcast(tuple(data.draw(st.integers(1, 2)) if size == 1 else size for size in view.shape))
    tensor, target = view.read(buffer), []
    while (left := tensor.numel() // torch.Size(target).numel()) > 1:
        target.append(data.draw(st.sampled_from([n for n in range(2, left + 1) if left % n == 0])))
    target.insert(data.draw(st.integers(0, len(target))), 1)
    try:
        expected = tensor.view(target)
    except RuntimeError:
        assert view.reshape(tuple(target)) is None
    else:
        assert torch.equal(view.reshape(tuple(target)).read(buffer), expected)
