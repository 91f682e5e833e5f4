"""Functions whose type and flavour follow their arguments.

Spark's function registry calls a builder while it analyses each call. Ours runs in Python, reads the
constant arguments, and returns a UDF made for that call.
"""

import json
from collections.abc import Callable
from typing import Any

from ..contract import Binding, Signature, Usage
from .calls import Calls

_CATALYST = "org.apache.spark.sql.catalyst."
_EXPRESSIONS = _CATALYST + "expressions."
_PLANS = _CATALYST + "plans.logical."

MakeUdf = Callable[[Usage, str, bool], tuple[Any, Binding]]
"""From a usage, its columns as text, and whether it stands in a view."""


class Analyzer:
    def __init__(self, spark: Any, make_udf: MakeUdf, calls: Calls | None) -> None:
        self._calls = calls
        self._jvm = spark._jvm
        self._gateway = spark.sparkContext._gateway
        self._optimizer = spark._jsparkSession.sessionState().optimizer()
        self._registry = spark._jsparkSession.sessionState().functionRegistry()
        self._make_udf = make_udf
        self._classes: dict[str, Any] = {}
        _start_callbacks(self._gateway)
        self._unwrap_try = self._try_get()

    def register(self, name: str, signature: Signature) -> None:
        builder = _Function1(lambda arguments: self._build_or_fail(signature, arguments))
        self._registry.createOrReplaceTempFunction(name, self._unwrap_try.compose(builder), "python_udf")

    def _build_or_fail(self, signature: Signature, arguments: Any) -> Any:
        try:
            return self._class("scala.util.Success")(self._build(signature, arguments))
        except Exception as error:
            message = {"errorMessage": f"{type(error).__name__}: {error}"}
            failure = self._class("org.apache.spark.sql.AnalysisException")(
                "USER_RAISED_EXCEPTION", self._class("PythonUtils").toScalaMap(message)
            )
            return self._class("scala.util.Failure")(failure)

    def _build(self, signature: Signature, arguments: Any) -> Any:
        positional, named = [], []
        for index in range(arguments.size()):
            argument = arguments.apply(index)
            if argument.nodeName() == "NamedArgumentExpression":
                named.append((argument.key(), argument.value()))
            else:
                positional.append(argument)

        constants, columns = {}, {}
        for parameter, expression in signature.match(positional, named).items():
            if parameter.constant:
                # `foldable()` would miss `nvl(null, 0.5)`.
                varies = not expression.deterministic() or not expression.references().isEmpty()
                if varies or self._object(_EXPRESSIONS + "SubExprUtils").containsOuter(expression):
                    raise signature.not_constant(parameter.name)
                constants[parameter.name] = expression
            elif parameter.required or expression.dataType().typeName() != "void":
                columns[parameter.name] = expression

        usage = Usage(signature.name, self._evaluate(constants), tuple(columns))
        row = self._struct(columns)
        in_view = self._object(_CATALYST + "analysis.AnalysisContext").get().nestedViewDepth() > 0
        udf, binding = self._make_udf(usage, row.canonicalized().toString(), in_view)
        call = udf._unwrapped._judf.builder(self._class("PythonUtils").toSeq([row]))
        if self._calls:
            tracker = self._object(_CATALYST + "QueryPlanningTracker").get()
            text = self._object(_CATALYST + "trees.CurrentOrigin").get().sqlText()
            self._calls.add(call.resultId().id(), binding, _value(tracker), _value(text))
        return call

    def _evaluate(self, constants: dict[str, Any]) -> str:
        if not constants:
            return json.dumps({})
        no_options = self._class("PythonUtils").toScalaMap({})
        zone = self._class("scala.Some")("UTC")
        as_json = self._class(_EXPRESSIONS + "StructsToJson")(no_options, self._struct(constants), zone)
        # Only the optimizer makes `nvl`, `current_date` and their like ready to evaluate.
        to_seq = self._class("PythonUtils").toSeq
        identifier = self._object(_EXPRESSIONS + "NamedExpression").newExprId()
        named = self._class(_EXPRESSIONS + "Alias")(
            as_json, "json", identifier, to_seq([]), self._object("scala.None"), to_seq([])
        )
        query = self._class(_PLANS + "Project")(to_seq([named]), self._class(_PLANS + "OneRowRelation")())
        return str(self._optimizer.execute(query).expressions().head().eval(None).toString())

    def _struct(self, fields: dict[str, Any]) -> Any:
        literal = self._object(_EXPRESSIONS + "Literal")
        children = [part for name, value in fields.items() for part in (literal.apply(name), value)]
        return self._class(_EXPRESSIONS + "CreateNamedStruct")(self._class("PythonUtils").toSeq(children))

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            self._classes[name] = getattr(self._jvm, name)
        return self._classes[name]

    def _object(self, name: str) -> Any:
        return getattr(self._class(name + "$"), "MODULE$")

    def _try_get(self) -> Any:
        """`Try.get` as a JVM function. An exception raised in Python would reach users as 20 KB of trace."""
        for_name = self._class("java.lang.Class").forName
        no_parameters = self._gateway.new_array(self._class("java.lang.Class"), 0)
        method = for_name("scala.util.Try").getMethod("get", no_parameters)
        handle = self._class("java.lang.invoke.MethodHandles").publicLookup().unreflect(method)
        function = self._class("java.lang.invoke.MethodHandleProxies").asInterfaceInstance(
            for_name("org.apache.spark.api.java.function.Function"), handle
        )
        return self._object("org.apache.spark.api.java.JavaPairRDD").toScalaFunction(function)


def _value(option: Any) -> Any:
    return option.get() if option.isDefined() else None


def _start_callbacks(gateway: Any) -> None:
    """Let the JVM call Python, and in the caller's own thread, where its context is."""
    from pyspark.java_gateway import ensure_callback_server_started  # a Connect client may lack py4j

    client = gateway.java_gateway_server.getCallbackClient
    is_pinned = type(gateway).__name__ == "ClientServer"
    connection = client().getPerThreadConnection() if is_pinned else None
    ensure_callback_server_started(gateway)  # type: ignore[no-untyped-call]
    if connection is not None:  # starting replaces the client, and the new one does not know this thread
        client().setPerThreadConnection(connection)


def latest_execution(spark: Any) -> int:
    """The id of the SQL execution that began last, or -1."""
    store = spark._jsparkSession.sharedState().statusStore()
    latest = store.executionsList(max(0, store.executionsCount() - 1), 1)
    return -1 if latest.isEmpty() else int(latest.head().executionId())


class _Function1:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.apply = function

    class Java:
        implements = ("scala.Function1",)
