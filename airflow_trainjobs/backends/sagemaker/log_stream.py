"""Reading one CloudWatch stream from a stored place, even once AWS has forgotten that place's token."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_trainjobs.backends.sagemaker.aws import Aws, AwsRefusal
from airflow_trainjobs.core.logs import PAGE_BYTES

GROUP = "/aws/sagemaker/TrainingJobs"
EVENTS_PER_PAGE = 2000
PAGES_BEFORE_A_JUMP = 10  # AWS can give empty pages without end

# AWS does not document it, but a forward token holds the id of the last event given, whose top bits are its time.
_TOKEN = re.compile(r"f/([1-9]\d{55})(/s)?")
_TIME_SHIFT = 144

LogEvent = Mapping[str, Any]


@dataclass(frozen=True)
class Place:
    """A token expires after 24 hours, so `time` and `count` say where it stands in a way that does not."""

    token: str | None = None  # with none, reading starts at `time`
    given: int = 0  # events after the token that were already given
    time: int | None = 0  # of the last event before the token, in milliseconds; None if that is not known
    count: int | None = 0  # events of that very time before the token; None if that is not known

    @classmethod
    def load(cls, cursor: Mapping[str, Any], stream: str) -> Place:
        token, given = cursor.get(stream) or (None, 0)
        time, count = cursor.get(f"{stream}@") or ((None, None) if token else (0, 0))
        return cls(token, given, time, count)

    def stored(self, stream: str) -> dict[str, Any]:
        """Under two keys, since the first release takes no more than a pair from the stream's own."""
        return {stream: [self.token, self.given], f"{stream}@": [self.time, self.count]}

    def after(self, events: Sequence[LogEvent], token: str | None) -> Place:
        time, count = self.time, self.count
        for event in events:
            if event["timestamp"] != time:
                count = None if time is None else 1
                time = event["timestamp"]
            elif count is not None:
                count += 1
        return Place(token, max(0, self.given - len(events)), time, count)


async def list_items(aws: Aws, operation: str, key: str, **request: Any) -> AsyncIterator[dict[str, Any]]:
    """The items of every page. There are none before the log group exists."""
    while reply := await aws.find("logs", operation, logGroupName=GROUP, **request):
        for item in reply[key]:
            yield item
        if not reply.get("nextToken"):
            return
        request["nextToken"] = reply["nextToken"]


class LogStream:
    def __init__(self, aws: Aws, name: str) -> None:
        self._aws = aws
        self._name = name

    async def page(self, place: Place, budget: int) -> tuple[list[str], Place, bool]:
        """About `budget` characters of messages, the place after them, and whether there may be more."""
        try:
            events, following = await self._get_from(place)
        except AwsRefusal as refusal:
            if refusal.code != "InvalidParameterException" or not place.token:
                raise
            place = await self._without_token(place)
            events, following = await self._get_from(place)
        messages, size = [event["message"] for event in events], 0
        for index in range(place.given, len(messages)):
            if size >= budget:
                return messages[place.given : index], replace(place, given=index), True
            size += len(messages[index])
        # A page can be short or empty in mid-stream. Only an unchanged token marks the end.
        return messages[place.given :], place.after(events, following), following != place.token

    async def tail(self, place: Place, count: int) -> tuple[list[str], Place]:
        count = min(max(count, 1), EVENTS_PER_PAGE)
        unread: list[str] = []
        is_at_start = place == Place()
        for _ in range(PAGES_BEFORE_A_JUMP):
            messages, place, moved = await self.page(place, PAGE_BYTES)
            unread += messages
            if not moved or len(unread) > count:
                break
        # A jump over no more than `count` lines could land on lines already given.
        if moved and (len(unread) > count or is_at_start):
            events, token = await self._get(startFromHead=False, limit=count)
            if events:
                return [event["message"] for event in events], Place(time=None, count=None).after(events, token)
        return unread[-count:], place

    async def _get_from(self, place: Place) -> tuple[list[LogEvent], str | None]:
        start = {"nextToken": place.token} if place.token else {"startTime": place.time or 0}
        return await self._get(startFromHead=True, limit=EVENTS_PER_PAGE, **start)

    async def _get(self, **request: Any) -> tuple[list[LogEvent], str | None]:
        reply = await self._aws.find("logs", "GetLogEvents", logGroupName=GROUP, logStreamName=self._name, **request)
        return (reply["events"], reply["nextForwardToken"]) if reply else ([], request.get("nextToken"))

    async def _without_token(self, place: Place) -> Place:
        """The same place, as a time and a number of events to pass over."""
        if place.count is not None:
            return Place(None, place.count + place.given, place.time)
        # The first release stored only the token, and a jump can land in the middle of a millisecond.
        if match := _TOKEN.fullmatch(place.token or ""):
            last_id, count = int(match[1]), 0
            time = last_id >> _TIME_SHIFT
            request = {"logStreamNames": [self._name], "startTime": time, "endTime": time}
            with contextlib.suppress(AwsRefusal):  # then that millisecond's lines repeat
                async for event in list_items(self._aws, "FilterLogEvents", "events", **request):
                    count += int(event["eventId"]) <= last_id
            return Place(None, count + place.given, time)
        return Place() if place.time is None else Place(None, place.given, place.time + 1)
