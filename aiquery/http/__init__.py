"""HTTP, without any wire format: the transport, signing in, retrying, and keeping secrets out of messages."""
