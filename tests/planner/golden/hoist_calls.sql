-- Before, on spark:
SELECT ai_query('bot', q) AS r FROM t WHERE ai_query('bot', q) <> '' AND id < 5

-- After:
-- Rules applied: one call, one column, cheap filters first
SELECT __answer_1 AS r FROM (
SELECT * FROM (
SELECT *, ai_query('bot', q, _row => xxhash64(0, CAST(q AS STRING), CAST(id AS STRING))) AS __answer_1 FROM (
SELECT * FROM (
SELECT `q`, `id`
FROM t
WHERE id < 5
) AS __rows(`q`, `id`)
) AS __rows
) AS __rows
WHERE __answer_1 <> ''
) AS __rows
