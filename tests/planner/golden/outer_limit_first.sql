-- Before, on duckdb:
SELECT r FROM (SELECT id, ai_query('bot', q) AS r FROM t) ORDER BY id LIMIT 5

-- After:
-- Rules applied: outer limit first, limit first, sliding window
SELECT r
FROM (SELECT __column_1 AS "id", __answer_5 AS "r" FROM (
SELECT *, __ai_query_collect(__ticket_6, 'bot', NULL, _row => __value_3) AS __answer_5 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_9 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_8 FROM (
SELECT *, __ai_query_submit('bot', __value_2, _row => __value_3, _place => __place_7) AS __ticket_6 FROM (
SELECT *, row_number() OVER () AS __place_7 FROM (
SELECT * FROM (
SELECT "__column_1", "__value_2", "__value_3"
FROM (
SELECT id, q, hash(0, id, q)
FROM t
ORDER BY "id"
LIMIT 5
) AS __rows(__column_1, __value_2, __value_3)
) AS __rows("__column_1", "__value_2", "__value_3")
) AS __rows
) AS __rows
)
) WHERE __ahead_8 IS NOT false
)
) WHERE __ahead_9 IS NOT false
) AS __rows
) AS __rows)
ORDER BY id
