"""Custom models on MLflow's real scoring server."""

import json

import pytest

PREDICTION = "STRUCT<price: DOUBLE, band: STRING>"


@pytest.fixture
def models(mlflow):
    return {name: mlflow.endpoint(name, "dataframe", batch_size=50) for name in ("price", "double")}


def houses(engine, sizes, rooms=None):
    engine.table(
        "t", {"id": range(len(sizes)), "size": sizes, "rooms": rooms or [2] * len(sizes)}, partitions=1
    )
    return engine.struct(size="size", rooms="rooms")


def test_features_go_in_batches_and_each_row_gets_its_prediction(engine, mlflow, models):
    engine.register(models)
    features = houses(engine, [i + 0.5 for i in range(200)])
    rows = engine.rows(f"SELECT size, ai_query('price', {features}, '{PREDICTION}') FROM t")
    assert len(rows) == 200
    assert all(p == {"price": 2 * size, "band": "high" if size > 50 else "low"} for size, p in rows)
    batches = [len(body["dataframe_records"]) for body in mlflow.take_bodies()]
    assert (sum(batches), max(batches)) == (200, 50)
    assert len(batches) <= 8


def test_a_bad_record_fails_only_its_row(engine, models):
    engine.register(models)
    sizes, rooms = [float(i) for i in range(40)], [2] * 40
    sizes[7], rooms[30] = -1.0, None
    features = houses(engine, sizes, rooms)
    results = dict(engine.rows(f"SELECT id, ai_query('price', {features}, '{PREDICTION}', false) FROM t"))
    failed = {i: results.pop(i)["errorMessage"] for i in (7, 30)}
    assert "ValueError" in failed[7]
    assert "rooms" in failed[30]
    assert {i: r["result"]["price"] for i, r in results.items()} == {i: 2.0 * i for i in results}


def test_the_return_type_is_the_predictions_or_the_replys(engine, models):
    engine.register(models)
    x = engine.struct(x=21)
    types = ["DOUBLE", "INT", "STRING", "STRUCT<predictions: ARRAY<DOUBLE>>"]
    calls = [f"ai_query('double', {x}, '{ddl}')" for ddl in types]
    assert engine.rows(f"SELECT {', '.join(calls)}, ai_query('double', {x})") == [
        (42.0, 42, "42.0", {"predictions": [42.0]}, "42.0")
    ]


def test_without_a_type_a_prediction_is_json(duck, models):
    duck.register(models)
    features = houses(duck, [1.5])
    prediction = duck.value(
        f"SELECT ai_query('price', {features}, modelParameters => {{'factor': 10}}) FROM t"
    )
    assert json.loads(prediction) == {"price": 30.0, "band": "low"}


def test_a_plain_value_goes_as_a_tensor(duck, models):
    duck.register(models)
    assert duck.column("SELECT ai_query('double', i, 'INT') FROM range(3) t(i)") == [0, 2, 4]


def test_a_nan_prediction_fails_its_row_and_costs_no_second_request(duck, mlflow, models):
    duck.register(models)
    results = duck.column("SELECT ai_query('double', {'x': i}, 'DOUBLE', false) FROM range(12, 15) t(i)")
    assert [r["result"] for r in results] == [24, None, 28]
    assert "NaN" in results[1]["errorMessage"]
    assert len(mlflow.take_bodies()) == 1


def test_a_prediction_of_another_type_fails_its_row(duck, models):
    duck.register(models)
    result = duck.value("SELECT ai_query('double', {'x': 0.25}, 'INT', false)")
    assert result["result"] is None
    assert "0.5" in result["errorMessage"]


def test_a_served_endpoint_without_a_task_is_a_custom_model(duck, workspace, mlflow):
    workspace.serve("doubler", None, f"{mlflow.url}/double/invocations")
    duck.register()
    assert duck.value("SELECT ai_query('doubler', {'x': 2}, 'DOUBLE')") == 4
    assert workspace.bodies == [{"dataframe_records": [{"x": 2}]}]
