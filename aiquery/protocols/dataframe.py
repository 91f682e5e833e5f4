"""Custom MLflow models: rows of features in, a prediction for each out."""

from typing import Any

from aiquery.datatypes.reasoning import may_hold_reasoning, without_reasoning
from aiquery.errors import RowError
from aiquery.jsontext import Json, check_depth
from aiquery.protocols import reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request


def build(request: Request) -> Json:
    # A value that is not a STRUCT has no column name, so it goes as a tensor.
    key = "dataframe_records" if all(isinstance(record, dict) for record in request.records) else "inputs"
    parameters = {"params": request.parameters} if request.parameters else {}
    return writing.merged({key: request.records} | parameters, request.extra_body)


@reading.reader
def parse(body: Any, count: int) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    predictions = body["predictions"]
    if count == 1 and not isinstance(predictions, list):
        predictions = [predictions]
    if not isinstance(predictions, list) or len(predictions) != count:
        raise RowError(f"The reply does not have one prediction for each of the {count} rows.")
    check_depth(predictions)
    return Reply({key: value for key, value in body.items() if key != "predictions"}, predictions=predictions)


async def attempt(exchange: Exchange, request: Request) -> Reply:
    reply = parse(await exchange.fetch(body=build(request)), len(request.records))
    if reply.predictions:
        reply.predictions = list(map(_answer, reply.predictions, request.records))
    return reply


def _answer(prediction: Any, record: Any) -> Any:
    """A custom model may wrap a language model."""
    if not isinstance(prediction, str) or not may_hold_reasoning(prediction):
        return prediction
    features = record.values() if isinstance(record, dict) else [record]
    return without_reasoning(prediction, "\n".join(map(str, features)))


PROTOCOL = Protocol("dataframe", "/invocations", attempt, takes="features", kind="model", span_type="UNKNOWN")
