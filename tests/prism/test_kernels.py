import torch
from hypothesis import given
from hypothesis import strategies as st

from prism.head.kernels import column_best, largest

# Rounding to bf16 makes many ties, which the quick ways must notice.
KINDS = st.sampled_from([torch.Tensor.float, torch.Tensor.bfloat16, lambda t: t.bfloat16().float()])


def drawn(rows, size, seed):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(seed))


@given(st.sampled_from([50, 1001, 4096, 8199]), st.integers(1, 17), KINDS, st.integers(0, 99))
def test_choosing_by_groups_finds_the_largest(size, count, kind, seed):
    values = kind(drawn(90, size, seed))
    ids = largest(values, count)
    assert torch.equal(values.gather(1, ids).sort(descending=True)[0], values.topk(count).values)
    assert all(len(set(row)) == count for row in ids.tolist())


def test_a_tie_in_one_row_does_not_hide_a_missing_number_in_another():
    values = drawn(64, 70, 0)
    values[3, :3], values[9, 5] = 9, torch.nan
    found, expected = values.gather(1, largest(values, 2)), values.topk(2).values
    torch.testing.assert_close(found.sort(descending=True)[0], expected, equal_nan=True)


@given(st.sampled_from([5, 16, 48, 256, 272]), KINDS, st.integers(0, 99))
def test_each_columns_best_is_its_first_maximum(rows, kind, seed):
    values = kind(drawn(rows, 300, seed))
    values[:, 7] = -torch.inf
    torch.testing.assert_close(column_best(values), tuple(values.max(0)), atol=0, rtol=0)
