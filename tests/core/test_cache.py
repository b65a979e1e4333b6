from tracer.core.cache import BoundedCache


def test_the_least_recently_used_entry_goes():
    cache = BoundedCache(2)
    assert [cache.get(key, key.upper) for key in "abac"] == [*"ABAC"]
    assert cache.values() == ["C", "A"]
    assert cache.get("a", str) == cache.add("a", "another") == "A"


def test_entries_count_by_weight_and_one_that_cannot_fit_displaces_nothing():
    cache = BoundedCache(4, len)
    for value in ("", "a", "bbb", "too long"):
        assert cache.add(value, value) == value
    assert cache.values() == ["bbb", "a"]
