"""Carries a stream between a Spark worker and the host on the driver, over Arrow Flight.

One Flight exchange serves one stream, in strict turns: the worker sends rows or just asks, and the
driver answers with results and how many more rows it would take. That is the backpressure.
"""

import contextlib
import dataclasses
import datetime
import hmac
import json
import secrets
import threading
from typing import Any

import pyarrow as pa
import pyarrow.flight as flight

from ..contract import Host, Usage, UsageError
from .calls import Calls, Source

_SERVER_NAME = "aiquery-relay"
# Executors reach the driver directly, and a dead peer is noticed within a minute.
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
]


class RelayError(RuntimeError):
    """The driver stopped the statement, or cannot be reached."""


@dataclasses.dataclass(frozen=True)
class RelayAddress:
    uri: str
    secret: str = dataclasses.field(repr=False)
    certificate: bytes | None = dataclasses.field(repr=False)


class _RequireSecret(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        if not hmac.compare_digest("".join(headers.get("authorization", [])).encode(), self._secret):
            raise flight.FlightUnauthenticatedError("This relay serves one Spark application only.")


class Relay(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(
        self, host: Host, calls: Calls, bind: str, advertise: str, port: int, encrypted: bool
    ) -> None:
        self._host = host
        self.cancelled_up_to = -1
        """SQL executions with an id up to this one may call nothing."""
        self._calls = calls
        self._closing = threading.Event()
        secret = secrets.token_urlsafe(32)
        certificate, key = self_signed(_SERVER_NAME) if encrypted else (None, None)
        scheme = "grpc+tls" if encrypted else "grpc"
        try:
            super().__init__(
                f"{scheme}://{_bracketed(bind)}:{port}",
                tls_certificates=[(certificate, key)] if encrypted else None,
                middleware={"secret": _RequireSecret(secret)},
            )
        except pa.ArrowException as error:
            raise UsageError(
                f"Cannot listen on {bind}:{port} for Spark's workers. Change relay_port."
            ) from error
        self.address = RelayAddress(f"{scheme}://{_bracketed(advertise)}:{self.port}", secret, certificate)

    def close(self) -> None:
        self._closing.set()
        # Shutting down waits for handlers, and one may wait for a worker that is busy elsewhere.
        shutdown = threading.Thread(target=self.shutdown, name="aiquery-relay-shutdown", daemon=True)
        shutdown.start()
        shutdown.join(5)

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        (function, constants, columns), source = json.loads(descriptor.command)
        try:
            usage = Usage(function, constants, tuple(columns))
            task = self._calls.task(Source(*source))
            if task.execution.isdecimal() and int(task.execution) <= self.cancelled_up_to:
                self._host.cancel(task.execution)
            with contextlib.closing(self._host.open_stream(usage, task)) as stream:
                for chunk in reader:
                    if self._closing.is_set():
                        raise UsageError(
                            "The registration was closed. Register again, and rebuild the query."
                        )
                    header, rows = _decode(chunk.app_metadata)
                    results, room = stream.exchange(rows, header["last"])
                    writer.write_metadata(_encode({"room": room}, pa.record_batch([results], ["result"])))
        except Exception as error:
            with contextlib.suppress(flight.FlightError, pa.ArrowException):  # the worker may be gone
                writer.write_metadata(_encode({"error": f"{type(error).__name__}: {error}"}, None))


class RelayStream:
    """The worker's end."""

    def __init__(self, address: RelayAddress, usage: Usage, source: Source) -> None:
        self._address = address
        self._command = json.dumps([dataclasses.astuple(usage), dataclasses.astuple(source)])
        self._client = flight.FlightClient(
            address.uri,
            tls_root_certs=address.certificate,
            override_hostname=_SERVER_NAME if address.certificate else None,
            generic_options=_CHANNEL_OPTIONS,
        )
        self._ends: tuple[Any, Any] | None = None

    def exchange(self, rows: pa.RecordBatch | None, last: bool) -> tuple[pa.Array, int]:
        try:
            if self._ends is None:
                options = flight.FlightCallOptions(
                    headers=[(b"authorization", self._address.secret.encode())]
                )
                self._ends = self._client.do_exchange(
                    flight.FlightDescriptor.for_command(self._command), options
                )
            writer, reader = self._ends
            # If the driver has hung up, its reason is still there to read.
            with contextlib.suppress(flight.FlightError, pa.ArrowException, OSError):
                writer.write_metadata(_encode({"last": last}, rows))
            header, results = _decode(reader.read_chunk().app_metadata)
        except (flight.FlightError, StopIteration) as error:
            raise RelayError(
                f"SetupError: This executor cannot reach aiquery on the driver at {self._address.uri}. "
                "If the registration was closed or replaced, build the query again. Otherwise open "
                'relay_port to the executors, or register with placement="executors". '
                f"({' '.join(str(error).split())[:200]})"
            ) from None
        if results is None:
            raise RelayError(header["error"])
        return results.column(0), header["room"]

    def close(self) -> None:
        if self._ends is not None:
            with contextlib.suppress(flight.FlightError, pa.ArrowException, OSError):
                self._ends[0].close()
        self._client.close()


def _encode(header: dict[str, Any], batch: pa.RecordBatch | None) -> pa.Buffer:
    """A self-contained message, so that neither end has to announce a schema before its first turn."""
    schema = pa.schema([]) if batch is None else batch.schema
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema.with_metadata({"header": json.dumps(header)})) as writer:
        if batch is not None:
            writer.write_batch(batch)
    return sink.getvalue()


def _decode(message: pa.Buffer) -> tuple[dict[str, Any], pa.RecordBatch | None]:
    reader = pa.ipc.open_stream(message)
    return json.loads(reader.schema.metadata[b"header"]), next(iter(reader), None)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def self_signed(host: str) -> tuple[bytes, bytes]:
    """A throwaway certificate and its key, as PEM. Workers get it through Spark, and trust it alone."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host)])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private
