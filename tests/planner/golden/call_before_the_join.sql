-- Before, on spark:
SELECT t.id FROM t JOIN u ON ai_query('bot', t.q) = u.said

-- After:
-- Rules applied: call before the join
SELECT t.id
FROM (
SELECT __column_1 AS `id`, __column_2 AS `q`, __answer_3 AS __answer_1 FROM (
SELECT *, ai_query('bot', __rows.`q`, _row => xxhash64(0, CAST(__rows.`id` AS STRING))) AS __answer_3 FROM (
SELECT * FROM (
SELECT *, `t`.`q`, `t`.`id`
FROM t
) AS __rows(__column_1, __column_2, `q`, `id`)
) AS __rows
) AS __rows
) AS `t` JOIN u ON __answer_1 = u.said
