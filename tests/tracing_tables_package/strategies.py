"""Whatever an agent may return as its trace."""

import json

from hypothesis import strategies as st

_KEYS = st.sampled_from(["code", "name", "NAME", "", "a.b", "\0", "attributes", "message", "exception.type"])
_ODD = [2**63, 2**64, -(2**63), 1e308, "\0", "exception", "ERROR", "SPAN_KIND_CLIENT", "[" * 200 + "]" * 200,
        "[" * 1000 + "]" * 1000, "9" * 400, '"\\ud800"', {"code": 2}]  # fmt: skip
_JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from(_ODD),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=4,
)
_IDS = st.sampled_from("abc") | _JUNK
_TIMES = st.sampled_from([1, 2**63 - 1, "1800000000000000000"]) | _JUNK
_ATTRIBUTES = st.dictionaries(_KEYS, _JUNK | _JUNK.map(json.dumps), max_size=4) | _JUNK
_EVENTS = st.fixed_dictionaries({"name": _JUNK, "timestamp": _TIMES, "attributes": _ATTRIBUTES})
_SPANS = st.fixed_dictionaries(
    {"span_id": _IDS, "parent_span_id": _IDS, "start_time_unix_nano": _TIMES, "attributes": _ATTRIBUTES},
    optional={
        **dict.fromkeys(["name", "kind", "status", "status_code", "context"], _JUNK),
        "end_time_unix_nano": _TIMES,
        "events": st.lists(_EVENTS, max_size=2) | _JUNK,
    },
)
_TRACES = st.lists(_SPANS, min_size=1, max_size=5).map(lambda spans: {"data": {"spans": spans}})
any_traces = _TRACES | _JUNK | _JUNK.map(lambda junk: {"data": {"spans": [junk]}})
