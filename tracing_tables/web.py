"""Two facts of HTTP, which the exporter needs and so does whoever uses this package."""

import email.utils
import ipaddress
import math
import time


def seconds_until(retry_after: object) -> float | None:
    """How long a `Retry-After` asks to wait. It holds seconds or a date, and anything else gives None."""
    try:
        date = email.utils.parsedate_tz(str(retry_after))
        seconds = email.utils.mktime_tz(date) - time.time() if date else float(str(retry_after))
    except (ValueError, OverflowError):
        return None
    return max(0.0, seconds) if math.isfinite(seconds) else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
