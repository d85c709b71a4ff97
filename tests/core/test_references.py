"""The float64 references, pinned by literal values and by torch's own operators."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hal
from hal.conformance import harness


@pytest.fixture
def normal():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def sdpa(q, k, v, mask, scale=None):
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(
        0, 1
    )


def causal_mask(queries, keys, window=None):
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask


@pytest.mark.parametrize(("window", "scale"), [(None, None), (1, None), (4, 0.3)])
@pytest.mark.parametrize("queries", [1, 5, 9])
def test_attention_equals_sdpa(normal, queries, window, scale):
    q, k, v = normal(queries, 6, 8), normal(9, 2, 8), normal(9, 2, 5)
    spec = hal.Attention(6, 2, 8, value_dim=5, scale=scale, window=window)
    assert_close(spec.reference(q, k, v)[0], sdpa(q, k, v, causal_mask(queries, 9, window), scale))


@pytest.mark.parametrize("causal", [True, False])
def test_ragged_attention_equals_sdpa(normal, causal):
    q, k, v = normal(4, 4, 8), normal(7, 2, 8), normal(7, 2, 8)
    out, _ = hal.RaggedAttention(4, 2, 8, causal=causal).reference(q, k, v)
    assert_close(out, sdpa(q, k, v, causal_mask(4, 7) if causal else None))


def test_lse_is_a_natural_logarithm():
    q, k, v = torch.zeros(1, 1, 1), torch.zeros(4, 1, 1), double(0, 0, 0, 1).view(4, 1, 1)
    out, lse = hal.Attention(1, 1, 1).reference(q, k, v)
    assert (out.item(), lse.item()) == pytest.approx((0.25, math.log(4)))


def test_cap_applies_to_scaled_scores_and_not_to_the_sink():
    spec = hal.Attention(1, 1, 1, scale=0.5, soft_cap=2.0, sinks=True)
    q, k, v = (double(value).view(1, 1, 1) for value in (3, 2, 1))
    out, lse = spec.reference(q, k, v, sinks=double(3))
    weight = math.exp(2 * math.tanh(1.5))
    total = weight + math.exp(3)
    assert (out.item(), lse.item()) == pytest.approx((weight / total, math.log(total)))


def test_latent_attention_equals_sdpa_on_expanded_keys(normal):
    q_nope, q_rope, latent, k_rope = normal(4, 3, 5), normal(4, 3, 2), normal(7, 6), normal(7, 2)
    w_uk, w_uv = normal(3, 5, 6), normal(3, 4, 6)
    out, lse = hal.LatentAttention(3, 6, 5, 2, 4).reference(
        q_nope, q_rope, latent, k_rope, w_uk, w_uv
    )
    q = torch.cat([q_nope, q_rope], -1)
    k = torch.cat([torch.einsum("tl,hdl->thd", latent, w_uk), k_rope[:, None].expand(7, 3, 2)], -1)
    assert_close(out, sdpa(q, k, torch.einsum("tl,hdl->thd", latent, w_uv), causal_mask(4, 7)))
    assert_close(lse[-1], (torch.einsum("hd,thd->ht", q[-1], k) / math.sqrt(7)).logsumexp(1))


def test_convolution_equals_conv1d(normal):
    x, weight, bias = normal(9, 5), normal(5, 4), normal(5)
    y, history = hal.CausalConv(5, 4).reference(x, weight, bias)
    assert_close(y, F.silu(F.conv1d(F.pad(x.T, (3, 0)), weight[:, None], bias, groups=5)).T)
    assert_close(history, x[-3:])


def test_convolution_of_a_short_prompt():
    spec = hal.CausalConv(1, 4, activation=None)
    y, history = spec.reference(double(1, 2)[:, None], torch.ones(1, 4))
    assert (y.flatten().tolist(), history.flatten().tolist()) == ([1, 3], [0, 1, 2])


@pytest.mark.parametrize(("tokens", "left"), [(3, 0.125), (7, 0.0078125)])
def test_states_decay_once_a_token(tokens, left):
    zero, one, half = torch.zeros(tokens, 1, 1), double(1).view(1, 1, 1), double(math.log(2))
    _, linear = hal.LinearAttention(1, 1, 1).reference(zero, zero, zero, half, state=one)
    _, mamba = hal.Mamba2(1, 1, 1, 1).reference(
        zero, zero[..., 0], -double(1), zero, zero, state=one
    )
    assert (linear.item(), mamba.item()) == pytest.approx((left, left))


def test_mamba2_equals_its_closed_form(normal):
    x, z, B, C = normal(6, 4, 3), normal(6, 4, 3), normal(6, 2, 5), normal(6, 2, 5)
    dt, dt_bias, D, A = normal(6, 4), normal(4), normal(4), -normal(4).abs()
    spec = hal.Mamba2(4, 3, 5, groups=2, dt_limit=(0.3, 1.0))
    y, state = spec.reference(x, dt, A, B, C, D=D, dt_bias=dt_bias, z=z)
    delta = F.softplus(dt + dt_bias).clamp(0.3, 1.0)
    total = (delta * A).cumsum(0)
    weights = (total[:, None] - total[None]).exp() * causal_mask(6, 6)[..., None] * delta
    B, C = B.repeat_interleave(2, 1), C.repeat_interleave(2, 1)
    mixed = torch.einsum("tsh,thn,shn,shp->thp", weights, C, B, x)
    assert_close(y, (mixed + D[:, None] * x) * F.silu(z))
    assert_close(state, torch.einsum("sh,shp,shn->hpn", weights[-1], x, B))


def test_linear_attention_equals_its_closed_form(normal):
    q, k, v, slopes = normal(6, 2, 3), normal(6, 2, 3), normal(6, 2, 5), double(0.1, 0.7)
    y, state = hal.LinearAttention(2, 3, 5, scale=0.3).reference(q, k, v, slopes)
    age = torch.arange(6)[:, None] - torch.arange(6)
    weights = (-age[..., None] * slopes).exp() * causal_mask(6, 6)[..., None]
    assert_close(y, 0.3 * torch.einsum("tsh,thk,shk,shv->thv", weights, q, k, v))
    assert_close(state, torch.einsum("sh,shk,shv->hkv", weights[-1], k, v))


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_delta_rule_equals_its_triangular_system(normal, per_channel):
    q, k, v, beta = normal(6, 2, 3), normal(6, 2, 3), normal(6, 4, 5), 2 * normal(6, 4).sigmoid()
    g = -normal(6, 4, 3 if per_channel else 1).abs()
    spec = hal.GatedDelta(4, 2, 3, 5, per_channel)
    y, state = spec.reference(q, k, v, g.squeeze(2), beta)
    q, k = (x / (x.norm(dim=2, keepdim=True) ** 2 + 1e-6).sqrt() for x in (q, k))
    q, k, grown = q[:, [0, 0, 1, 1]], k[:, [0, 0, 1, 1]], g.cumsum(0).exp()
    scores, overlaps = (torch.einsum("thk,shk->hts", x * grown, k / grown) for x in (q, k))
    system = torch.eye(6) + beta.T[..., None] * overlaps.tril(-1)
    u = torch.linalg.solve(system, (beta[..., None] * v).transpose(0, 1))
    assert_close(y, (scores.tril() @ u).transpose(0, 1) / 3**0.5)
    assert_close(state, torch.einsum("shk,hsv->hkv", k * grown[-1] / grown, u))


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_the_comparison_sees_one_bad_token_in_a_thousand(normal, factor):
    want = normal(1000, 64)
    got = want.bfloat16()
    harness.assert_close(got, want, torch.bfloat16)
    got[617] *= factor
    with pytest.raises(AssertionError, match=r"1 of 1000 .* \[617\]"):
        harness.assert_close(got, want, torch.bfloat16)
