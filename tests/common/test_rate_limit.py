"""Token buckets, on a clock of the test's own."""

from joulepace.common.rate_limit import TokenBuckets


def test_a_bucket_allows_a_burst_and_then_its_rate_and_is_forgotten_when_full():
    buckets = TokenBuckets(per_s=2, capacity=10)
    assert [buckets.spend("a", 1, 0.0) for _ in range(99)].count(True) == 10
    assert buckets.spend("b", 10, 0.0)
    assert [buckets.spend("a", 1, step / 8) for step in range(801)].count(True) == 200
    assert len(buckets) == 1
