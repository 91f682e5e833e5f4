"""What a call costs, in US dollars: by the declared prices, or else by those that genai-prices ships."""

import functools
import time
from typing import Any, NamedTuple

from aiquery.protocols.messages import Reply
from aiquery.settings import Endpoint


class Rates(NamedTuple):
    """For a million tokens. None is unknown."""

    input: float | None = None
    output: float | None = None
    cached: float | None = None
    written: float | None = None
    written_for_an_hour: float | None = None


_LISTED_AS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")


class Price:
    def __init__(self, declared: Endpoint, price_list: str | None, model: str | None) -> None:
        self._declared, self._list, self._model = declared, price_list, model or ""
        self._is_declared = declared.input_price is not None or declared.output_price is not None
        self.may_be_known = self._is_declared or price_list is not None
        # Pricing each call through the library would take as long as all the rest of it.
        self._tiers = functools.lru_cache(maxsize=32)(self._find_tiers)

    def rates(self, input_tokens: int = 0, model: str = "", service_tier: str = "") -> Rates:
        """Some prices go by the time of day, and some by the length of the prompt."""
        tiers = self._tiers(model, service_tier, int(time.time() // 60))
        return next(rates for above, rates in tiers if input_tokens > above)

    def of(self, reply: Reply) -> float | None:
        """None if the reply has no usage, or if some of its tokens have no price."""
        if not self.may_be_known or (reply.input_tokens, reply.output_tokens) == (None, None):
            return None
        body = reply.raw if isinstance(reply.raw, dict) else {}
        if self._list == "openrouter" and not self._is_declared and (billed := _billed(body)) is not None:
            return billed
        read = reply.input_tokens or 0
        rates = self.rates(read, str(body.get("model") or ""), str(body.get("service_tier") or ""))
        cached, written, for_an_hour = reply.cached_tokens, reply.written_tokens, reply.hour_tokens
        counts = (
            max(0, read - cached - written),
            reply.output_tokens,
            cached,
            written - for_an_hour,
            for_an_hour,
        )
        cost = 0.0
        for count, rate in zip(counts, rates, strict=True):
            if count and rate is None:
                return None
            cost += (count or 0) * (rate or 0)
        return cost / 1e6

    def of_tokens(self, input_tokens: int | None, output_tokens: int | None = None) -> float | None:
        return self.of(Reply(None, input_tokens=input_tokens, output_tokens=output_tokens))

    def _find_tiers(self, model: str, service_tier: str, minute: int) -> list[tuple[int, Rates]]:
        """The model that a reply names is more exact than an alias or a deployment."""
        listed = _listed(self._list, model, service_tier) or _listed(self._list, self._model, service_tier)
        starts = {-1, *(tier.start for price in listed for tier in getattr(price, "tiers", ()))}
        return [
            (start, self._with_declared(Rates(*(_above(start, price) for price in listed))))
            for start in sorted(starts, reverse=True)
        ]

    def _with_declared(self, listed: Rates) -> Rates:
        """A declared input price keeps the listed discount for cached tokens."""
        declared = self._declared
        plain = _first(declared.input_price, listed.input)

        def scaled(rate: float | None) -> float | None:
            return plain if rate is None or plain is None or not listed.input else rate * plain / listed.input

        return Rates(
            plain,
            _first(declared.output_price, listed.output),
            _first(declared.cached_input_price, scaled(listed.cached)),
            scaled(listed.written),
            scaled(_first(listed.written_for_an_hour, listed.written)),
        )


def _listed(price_list: str | None, model: str, service_tier: str) -> list[Any]:
    """A price for each of `_LISTED_AS`, or nothing for a model that is not listed."""
    if not (price_list and model):
        return []
    import genai_prices

    context = {"service_tier": service_tier} if service_tier else None
    try:
        found = genai_prices.calc_price(
            genai_prices.Usage(), model, provider_id=price_list, price_context=context
        )
    except LookupError:
        return []
    return [getattr(found.model_price, name) for name in _LISTED_AS]


def _above(start: int, price: Any) -> float | None:
    """The price for prompts of more than `start` tokens."""
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return None if price is None else float(price)


def _billed(body: dict[str, Any]) -> float | None:
    """OpenRouter's price depends on the upstream that it chose, so it reports the cost."""
    usage = body.get("usage")
    cost = usage.get("cost") if isinstance(usage, dict) and not usage.get("is_byok") else None
    return float(cost) if isinstance(cost, int | float) and cost >= 0 else None


def _first(preferred: float | None, otherwise: float | None) -> float | None:
    return otherwise if preferred is None else preferred


def dollars(cost: float) -> str:
    """With three significant digits at least.

    >>> dollars(1234.5), dollars(0.000012345), dollars(0)
    ('$1,234.50', '$0.0000123', '$0.00')
    """
    digits = max(2, 2 - int(f"{cost:e}".partition("e")[2]))
    return f"${cost:,.{digits}f}"
