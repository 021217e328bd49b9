import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from uni3d.model.kernels import ChannelNorm, tiled_convolve, tiled_correlate, walking_find
from uni3d.model.sparse import Sites, SparseTensor, concatenate, search_find, tap_offsets
from uni3d.model.sparse_layers import GenerativeConv, InstanceNorm, SparseConv, gather_convolve, gather_correlate

grids = st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(1, 7), st.integers(1, 7))
channels, densities, seeds = st.integers(1, 18), st.sampled_from([0.0, 0.1, 0.5, 1.0]), st.integers(0, 999)
precisions = st.sampled_from([torch.float32, torch.float64])  # the tiled kernels, and the plain torch path


def random_volume(grid, inputs, density, seed, dtype=torch.float32, device="cpu"):
    torch.manual_seed(seed)
    keep = torch.rand(grid, device=device) < density
    dense = torch.randn(grid[0], inputs, *grid[1:], dtype=dtype, device=device).requires_grad_()
    return dense, dense * keep[:, None], SparseTensor.from_dense(dense, keep)


def assert_same(result, reference, leaves, shift=0):
    """Equal values at the result's sites, and equal gradients."""
    coords = result.sites.coords - result.sites.coords.new_tensor([0, shift, shift, shift])
    expected = reference.movedim(1, -1)[*coords.T]
    torch.testing.assert_close(result.features, expected, atol=2e-4, rtol=1e-4)
    weights = torch.randn_like(expected)
    gradients = (torch.autograd.grad(each, leaves, weights, retain_graph=True) for each in (result.features, expected))
    torch.testing.assert_close(*gradients, atol=5e-4, rtol=1e-3)


def dense_weight(layer, size):
    return layer.kernel.view(size, size, size, *layer.kernel.shape[1:]).permute(4, 3, 2, 1, 0)


@pytest.mark.parametrize(
    ("size", "stride", "low"), [(1, 1, 0), (3, 1, -1), (3, 2, -1), (4, 2, 0), (4, 2, -1), (2, 1, 0)]
)
@given(grids, channels, channels, densities, seeds, precisions)
def test_convolution_equals_dense(size, stride, low, grid, inputs, outputs, density, seed, dtype):
    leaf, dense, sparse = random_volume(grid, inputs, density, seed, dtype)
    layer = SparseConv(inputs, outputs, size, stride, bias=True, low=low).to(dtype)
    torch.nn.init.normal_(layer.bias)
    result = layer(sparse)
    expected_sites = (sparse.sites.coords // torch.tensor([1, stride, stride, stride])).unique(dim=0)
    assert torch.equal(result.sites.coords, expected_sites)
    reference = F.conv3d(F.pad(dense, (-low, 4) * 3), dense_weight(layer, size), layer.bias, stride)
    assert_same(result, reference, (leaf, layer.kernel, layer.bias))


@given(grids, channels, channels, densities, seeds, precisions, st.sampled_from([0, -1]))
def test_generative_convolution_equals_dense(grid, inputs, outputs, density, seed, dtype, low):
    leaf, dense, sparse = random_volume(grid, inputs, density, seed, dtype)
    layer = GenerativeConv(inputs, outputs, low).to(dtype)
    result, reference = layer(sparse), F.conv_transpose3d(dense, dense_weight(layer, 4).transpose(0, 1), stride=2)
    assert len(result.sites) == (reference.abs().sum(1) > 0).sum()
    assert_same(result, reference, (leaf, layer.kernel), shift=low)


def test_a_stack_of_layers_on_each_device(device):
    leaf, dense, sparse = random_volume((2, 6, 5, 7), 4, 0.4, 0, torch.float64, device)
    down, up = SparseConv(4, 8, 2, 2).to(leaf), GenerativeConv(8, 3).to(leaf)
    middle = F.conv3d(F.pad(dense, (0, 1) * 3), dense_weight(down, 2), stride=2)
    reference = F.conv_transpose3d(middle, dense_weight(up, 4).transpose(0, 1), stride=2)
    assert_same(up(down(sparse)), reference, (leaf, down.kernel, up.kernel))


@given(grids, channels, seeds)
def test_instance_norm_equals_dense_on_a_full_grid(grid, inputs, seed):
    leaf, dense, sparse = random_volume((*grid[:3], grid[3] + 2), inputs, 1.0, seed, torch.float64)
    layer = InstanceNorm(inputs).double()
    variance, mean = torch.var_mean(dense, (2, 3, 4), correction=0, keepdim=True)
    reference = (dense - mean) / (variance + 1e-8).sqrt() * layer.weight[:, None, None, None]
    assert_same(layer(sparse), reference, (leaf, layer.weight))


def test_instance_norm_takes_samples_with_one_site_or_none():
    sites = Sites.of(torch.tensor([(0, 1, 1, 1), (2, 0, 0, 0), (2, 0, 0, 1)]), samples=4)
    result = InstanceNorm(1)(SparseTensor(sites, torch.tensor([[5.0], [1], [3]])))
    torch.testing.assert_close(result.features[:, 0], torch.tensor([0.0, -1, 1]), atol=1e-2, rtol=0)


@given(grids, densities, densities, seeds)
def test_skip_connection_after_pruning_equals_dense(grid, first_density, second_density, seed):
    first_leaf, first_dense, first = random_volume(grid, 2, first_density, seed)
    second_leaf, second_dense, second = random_volume(grid, 3, second_density, seed + 1)
    joined = concatenate(first, second.prune(second.features[:, 0] > 0))
    reference = torch.cat([first_dense, second_dense * (second_dense[:, :1] > 0)], dim=1)
    assert torch.equal(joined.dense(grid[1:]), reference)
    assert_same(joined, reference, (first_leaf, second_leaf))


def test_sites_at_and_past_the_edges_do_not_wrap():
    coords = torch.tensor(
        [(0, -1, -1, -1), (0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 1, 0), (0, 255, 255, 255), (1, 0, 0, 0)]
    )
    sites = Sites.of(coords, samples=2)
    assert torch.equal(sites.coords, coords)
    assert (sites.neighbours(-1, 3) < len(sites)).sum(1).tolist() == [2, 3, 1, 2, 1, 1]
    assert sites.halved.coords[0].tolist() == [0, -1, -1, -1]
    assert SparseTensor(sites, torch.ones(6, 1)).dense((2, 2, 2)).sum() == 3


def test_keys_stay_distinct_in_a_large_batch():
    coords = F.pad(torch.arange(5000, dtype=torch.int32)[:, None], (0, 3), value=255)
    sites = Sites.of(coords, samples=5000)
    assert sites.counts == [1] * 5000
    assert ((sites.neighbours(-1, 3) < 5000).sum(1) == 1).all()


def test_coordinates_out_of_range_are_refused():
    with pytest.raises(ValueError, match="must lie between"):
        Sites.of(torch.tensor([(0, 0, 5000, 0)]), samples=1)


@pytest.mark.parametrize("lanes", [8, 32], ids=["AVX2 and Arm", "AVX-512"])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 24), (13, 8), (3, 16), (9, 1), (40, 48), (8, 64)])
def test_tuned_kernels_equal_the_plain_ones_on_many_rows(lanes, inputs, outputs, monkeypatch):
    monkeypatch.setattr("uni3d.model.kernels.LANES", lanes)
    sites = Sites.of(F.pad(torch.randint(-5, 30, (9001, 3)), (1, 0)), samples=1)
    offsets = tap_offsets(-1, 3, sites.keys.device)
    table = search_find(sites.keys, sites.keys, offsets)
    assert torch.equal(walking_find(sites.keys, sites.keys, offsets), table)
    features, gradient = torch.randn(len(sites), inputs), torch.randn(len(sites), outputs)
    kernel = torch.randn(27, inputs, outputs)
    for tuned, plain, other in (
        (tiled_convolve, gather_convolve, kernel),
        (tiled_correlate, gather_correlate, gradient),
    ):
        torch.testing.assert_close(tuned(features, table, other), plain(features, table, other), atol=2e-3, rtol=1e-4)


@given(st.integers(3, 3000), st.integers(1, 15), seeds)
def test_the_cpu_norm_equals_torchs(count, width, seed):
    torch.manual_seed(seed)
    leaves = [
        each.requires_grad_() for each in (torch.randn(count, width) + 30, torch.randn(width), torch.randn(width))
    ]
    rows, weight, bias = (each.double() for each in leaves)
    results = ChannelNorm.apply(*leaves, 1e-8), F.batch_norm(rows, None, None, weight, bias, True, eps=1e-8).float()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    gradient = torch.randn(count, width)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, gradient) for each in results), atol=2e-3, rtol=1e-3)
