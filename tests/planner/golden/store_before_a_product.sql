-- Before, on spark:
SELECT r FROM (SELECT ai_query('bot', q) AS r FROM t) a CROSS JOIN u

-- After:
-- Rules applied: answers stored before a product
SELECT r FROM (SELECT /*+ REPARTITION */ * FROM (
SELECT __answer_1 AS r FROM (
SELECT *, ai_query('bot', q, _row => xxhash64(0, CAST(q AS STRING))) AS __answer_1 FROM (
SELECT * FROM (
SELECT `q`
FROM t
) AS __rows(`q`)
) AS __rows
) AS __rows
)) a CROSS JOIN u
