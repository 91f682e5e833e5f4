-- Before, on duckdb:
SELECT upper(q) AS loud, ai_query('bot', loud) AS r FROM t

-- After:
-- Rules applied: sliding window
SELECT upper(q) AS loud, __answer_1 AS r FROM (
SELECT *, __ai_query_collect(__ticket_2, 'bot', NULL, _row => hash(0, q)) AS __answer_1 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_5 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_4 FROM (
SELECT *, __ai_query_submit('bot', (upper(q)), _row => hash(0, q), _place => __place_3) AS __ticket_2 FROM (
SELECT *, row_number() OVER () AS __place_3 FROM (
SELECT * FROM (
SELECT "q"
FROM t
) AS __rows("q")
) AS __rows
) AS __rows
)
) WHERE __ahead_4 IS NOT false
)
) WHERE __ahead_5 IS NOT false
) AS __rows
) AS __rows
