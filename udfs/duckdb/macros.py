"""The SQL macros that give our UDFs named arguments, and a type and flavour for each call.

Every function `f` gets three. `f(...)` is `__f_collect(__f_submit(...), ...)` in one step; apart,
they let a query submit all of its rows before it waits for any.
"""

from ..contract import Signature

# DuckDB refuses a macro whose body gives `from_json` a structure that is not yet a constant. So the
# macros are created over the placeholder, which is then replaced.
PLACEHOLDER = "CREATE OR REPLACE TEMP MACRO {udf}null_of(structure) AS NULL"
NULL_OF = "CREATE OR REPLACE TEMP MACRO {udf}null_of(structure) AS from_json('null', structure)"

# The transaction's id alone starts again in each attached database. The epoch is read once a query.
_STATEMENT = "concat(txid_current(), ':', epoch_us(now()), ':', {udf}epoch(0))"
# The id that DuckDB gives while it only binds a relation. Asking for the query's text then crashes it.
NO_QUERY = 2**64 - 1
_QUERY_TEXT = f"CASE WHEN current_query_id() <> {NO_QUERY} THEN current_query() END"


def epoch_of(statement: str) -> int:
    return int(statement.rpartition(":")[2])


def macro_bodies(signature: Signature, prefix: str, udf: str) -> dict[str, str]:
    """The macros' names, each with its parameters and body. `udf` starts each UDF's name."""
    parameters = ", ".join(f'"{p.name}"' + ("" if p.required else " := NULL") for p in signature.parameters)
    constants = [p.name for p in signature.parameters if p.constant]
    columns = [p for p in signature.parameters if not p.constant]

    # An argument is pasted wherever it is used, so a required column, which may hold a call of its
    # own, is evaluated in one place only.
    given = ", ".join(
        f"'{p.name}'" if p.required else f"""CASE WHEN typeof("{p.name}") <> '"NULL"' THEN '{p.name}' END"""
        for p in columns
    )
    usage = f"json_array('{signature.name}', {_pack(constants)}, [{given}])::VARCHAR"
    varying = ", ".join(f"CASE WHEN NOT {_is_constant(name)} THEN '{name}' END" for name in constants)
    check = f"{udf}null_of({udf}check('{signature.name}', concat_ws(',', {varying})))"

    rows = (
        f"invoke(lambda __row: struct_pack(arguments := __row, token := {udf}token(__row)), "
        f"{_pack([p.name for p in columns])})"
    )
    call = f"struct_pack(usage := {udf}usage({usage}), site := typeof({udf}null_of({udf}site(0))))"
    # The plan is made only for the rare query whose text does not show all of its calls.
    unclear = f"{udf}meet(current_query_id(), {_QUERY_TEXT}, __call['usage'], __call['site'])"
    plan = f"json_serialize_plan({unclear}, skip_null := true, skip_empty := true)"
    met = f"struct_pack(query := {udf}each_row({udf}read_plan(current_query_id(), {plan})), site := __call['site'])"
    evaluation = f"struct_insert(invoke(lambda __call: {met}, {call}), instance := {udf}token(0))"
    # That is what makes a per-row call volatile. For a stable call the index is NULL, and the binder drops it.
    # A call on constants stays volatile too, or DuckDB would make it whenever it binds or explains the query.
    on_constants = " AND ".join(_is_constant(p.name) for p in columns if p.required)
    evaluation = f"list_extract([{evaluation}], CASE WHEN {udf}per_row({usage}) OR {on_constants} THEN 1 END)"
    statement = _STATEMENT.format(udf=udf)
    submit = f"{udf}submit({udf}usage({usage}), {statement}, {rows}, {evaluation})"

    def collect(ticket: str) -> str:
        carrier = f"{udf}collect({udf}usage({usage}), {statement}, {ticket})"
        typed = f"cast_to_type({carrier}, {udf}null_of({udf}shape({usage})))"
        return f"struct_extract_at({typed}, 1)"

    def checked(body: str) -> str:
        return f"CASE WHEN {check} IS NULL THEN {body} END"

    name = prefix + signature.name
    return {
        name: f"({parameters}) AS {checked(collect(submit))}",
        f"__{name}_submit": f"({parameters}) AS {checked(submit)}",
        f"__{name}_collect": f"(__ticket, {parameters}) AS {collect('__ticket')}",
    }


def _pack(names: list[str]) -> str:
    return "struct_pack(" + ", ".join(f'"{name}" := "{name}"' for name in names) + ")"


def _is_constant(name: str) -> str:
    """Known while binding: `json_extract` gives a list for a wildcard only when the path is a constant."""
    path = f"""CASE WHEN "{name}" IS NULL THEN '$[*]' ELSE '$.*' END"""
    return f"typeof(json_extract('[]', {path})) = 'JSON[]'"
