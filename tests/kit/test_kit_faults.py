"""A quick run catches each driver with one planted fault, in the case that is meant for it."""

import pytest
from faults import FAULTS

VARIANT = "cuts/every_variant_through_every_phase"
CAUGHT_BY = {
    "stale-state": "a_one_token_prompt_is_not_a_decode/mamba2",
    "state-masked-by-multiplying": "reused_memory_gives_the_bits_of_clean_memory/conv/2",
    "base-2-lse": "two_parts_merge_in_base_e",
    "base-2-merge": "two_parts_merge_in_base_e",
    "transposed-lse": "lse_is_tokens_by_heads/ragged",
    "infinite-lse-without-keys": "key_counts_differ_from_query_counts/ragged/2,7",
    "nan-from-two-empty-parts": "merging_empty_parts_is_safe",
    "write-to-the-pad-slot": "a_padding_row_replaces_a_live_one/conv/captured",
    "negative-location-wraps": "write_touches_only_its_locations/attention/int32",
    "lost-rollback": "any_number_of_drafts_is_withdrawn/linear",
    "lost-deepest-rollback": "any_number_of_drafts_is_withdrawn/delta/",
    "read-of-the-page-tail": f"{VARIANT}/attention/",
    "changed-source": "forks_only_read_their_source/mamba2",
    "ignored-source": "forks_only_read_their_source/conv",
    "ignored-softmax-scale": f"{VARIANT}/attention-odd",
    "ignored-cache-scale": f"{VARIANT}/attention-fp8",
    "ignored-latent-scale": f"{VARIANT}/mla-fp8",
    "ignored-sinks": f"{VARIANT}/window",
    "ignored-soft-cap": f"{VARIANT}/attention-odd",
    "window-one-too-wide": f"{VARIANT}/window",
    "ignored-step-bias": f"{VARIANT}/mamba2/",
    "rope-left-out-of-decode": f"{VARIANT}/mla/",
    "continuation-loses-its-history": "a_continuation_keeps_its_history/linear/15",
    "rows-assumed-adjacent": "rows_come_in_any_order/conv",
    "fp8-variants-confused": "fp8_variants_are_not_confused/float8_e4m3fnuz",
    "page-offset-in-32-bits": "pages_and_slots_past_32_bits/attention",
    "strides-ignored": "views_into_a_fused_projection/conv/aligned",
    "scratch-assumed-zero": "shared_scratch_may_hold_anything/conv",
    "write-past-the-workspace": "the_declared_workspace_serves_the_largest_batches/conv",
    "write-past-the-output": f"{VARIANT}/conv/",
    "write-before-the-cache": f"{VARIANT}/mamba2/",
    "changed-input": f"{VARIANT}/linear/",
    "changed-parameter": f"{VARIANT}/conv/",
    "neighbour-leaks-in": "a_neighbours_values_never_change_a_bit/conv",
    "state-rounded-to-16-bits": f"{VARIANT}/mamba2/",
    "wrong-in-float16-only": "mixed_step_in_every_type/conv",
    "ties-go-to-the-later-entry": "of_equal_scores_the_earliest_win/indexer/zero",
    "selection-not-padded": "the_padding_of_a_selection_is_written/indexer/",
    "unseen-index-taken-as-padding": "an_unseen_index_spoils_its_token_alone/sparse/next/",
    "only-minus-one-is-padding": f"{VARIANT}/sparse/",
    "entry-from-the-groups-first-token": f"{VARIANT}/sparse-compressed",
    "ignored-position-bias": f"{VARIANT}/compressor/",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(conformance, fault):
    run = conformance(fault, CAUGHT_BY[fault], flags=["--quick", "--workers", "0"])
    assert not run.passed
    assert {case["kernel"] for case in run.failed} == {fault}
    assert all("AssertionError" in case["details"] for case in run.failed)


def test_the_same_wrapping_without_a_fault_passes_those_cases(conformance):
    assert conformance("sound", *CAUGHT_BY.values(), flags=["--quick", "--workers", "0"]).passed
