-- Before, on duckdb:
SELECT r FROM (SELECT id + 1 AS n, ai_query('bot', q) AS r FROM t) WHERE n < 5

-- After:
-- Rules applied: outer filter first, sliding window
SELECT r
FROM (SELECT id + 1 AS n, __answer_1 AS r FROM (
SELECT *, __ai_query_collect(__ticket_2, 'bot', NULL, _row => hash(0, id, q)) AS __answer_1 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_5 FROM (
SELECT * FROM (
SELECT *, lead(true, 2047) OVER () AS __ahead_4 FROM (
SELECT *, __ai_query_submit('bot', q, _row => hash(0, id, q), _place => __place_3) AS __ticket_2 FROM (
SELECT *, row_number() OVER () AS __place_3 FROM (
SELECT * FROM (
SELECT "id", "q"
FROM t
WHERE (id + 1) < 5
) AS __rows("id", "q")
) AS __rows
) AS __rows
)
) WHERE __ahead_4 IS NOT false
)
) WHERE __ahead_5 IS NOT false
) AS __rows
) AS __rows)
