-- Before, on duckdb:
SELECT ai_query('bot', q) AS r FROM t ORDER BY id LIMIT 5

-- After:
-- Rules applied: limit first, sliding window
SELECT __answer_4 AS "r" FROM (
SELECT *, __ai_query_collect(__ticket_5, 'bot', NULL, _row => __value_2) AS __answer_4 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_8 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_7 FROM (
SELECT *, __ai_query_submit('bot', __value_1, _row => __value_2, _place => __place_6) AS __ticket_5 FROM (
SELECT *, row_number() OVER () AS __place_6 FROM (
SELECT * FROM (
SELECT "__value_1", "__value_2"
FROM (
SELECT q, hash(0, q, id)
FROM t
ORDER BY id
LIMIT 5
) AS __rows(__value_1, __value_2)
) AS __rows("__value_1", "__value_2")
) AS __rows
) AS __rows
)
) WHERE __ahead_7 IS NOT false
)
) WHERE __ahead_8 IS NOT false
) AS __rows
) AS __rows
