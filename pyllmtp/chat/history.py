"""Rewrites a history into forms that a chat template takes, so that none of it is lost."""

from collections.abc import Iterator
from itertools import groupby

from pyllmtp.chat.messages import Json
from pyllmtp.chat.placeholders import call_as_text
from pyllmtp.chat.quoting import CodeTracker


def fold_instructions(messages: list[Json], late_system: bool) -> list[Json]:
    """Merge the leading system messages. Later ones join a turn, unless the template takes them.

    A later one never moves to the start, or opens a turn inside a tool loop. Either would change
    how the template writes what came before, and the cache would be lost.
    """
    turns: list[list[Json]] = []
    joinable = False
    for message in messages:
        role, before = message["role"], turns[-1][0]["role"] if turns else None
        misplaced = role == "system" and before is not None and not late_system
        if role == before == "system" or (misplaced and before != "assistant"):
            joins = True
        else:
            joins, joinable = joinable and role == "user", misplaced
        if joins:
            turns[-1].append(message)
        else:
            turns.append([message | {"role": "user"} if misplaced else message])
    return [*map(_merged, turns)]


def with_reasoning_apart(message: Json, start: str, end: str, is_last: bool) -> Json:
    """Some clients resend an answer's reasoning inside its content, between the model's tags."""
    if message["role"] != "assistant" or "reasoning_content" in message or not (start and end):
        return message
    content = message["content"]
    before, closed, after = content.partition(end)
    if before.lstrip().startswith(start):
        is_reasoning, before = bool(closed) or is_last, before.lstrip().removeprefix(start)
    else:  # where the template opens the reasoning, the model writes only the closing tag
        is_on_its_own = before.endswith("\n") and after.startswith("\n\n")
        is_reasoning = is_on_its_own and start not in before and not CodeTracker(before).is_in_fence
    if not is_reasoning:
        return message
    reasoning = before.lstrip().removesuffix("\n" * bool(closed))
    return message | {"reasoning_content": reasoning, "content": after.lstrip()}


def with_results_in_order(messages: list[Json]) -> list[Json]:
    """Many templates show no ids, so a result must stand in the place of its call, or name it."""
    ordered: list[Json] = []
    calls_by_id: dict[str, Json] = {}
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            ordered += _paired(
                [*run], ordered[-1].get("tool_calls", []) if ordered else [], calls_by_id
            )
            continue
        for message in run:
            ordered.append(message)
            calls_by_id |= {
                call["id"]: call for call in message.get("tool_calls", ()) if call["id"]
            }
    return ordered


def with_tools_as_text(messages: list[Json], only_stray_results: bool) -> list[Json]:
    """Write calls and results into plain messages. A stray result follows no call."""
    rewritten, follows_call = [], False
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool" and not (follows_call and only_stray_results):
            message = {"role": "user", "content": f"[Tool result]\n{message['content']}"}
        elif calls and not only_stray_results:
            lines = [message["content"], *(call_as_text(call["function"]) for call in calls)]
            message = {name: value for name, value in message.items() if name != "tool_calls"}
            message["content"] = "\n".join(filter(None, lines))
        follows_call = bool(calls) or message["role"] == "tool"
        rewritten.append(message)
    return rewritten


def with_text_before_calls(messages: list[Json]) -> Iterator[Json]:
    """For a template that shows either a message's content or its calls."""
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        yield message


def with_user_turn_first(messages: list[Json]) -> list[Json]:
    """For a template that needs a question, which an agent may have trimmed away."""
    n_system = int(messages[0]["role"] == "system")
    if messages[n_system:] and messages[n_system]["role"] == "user":
        return messages
    return [*messages[:n_system], {"role": "user", "content": ""}, *messages[n_system:]]


def alternating(messages: list[Json]) -> list[Json]:
    """The plainest form: the user and the assistant take turns, with only text."""
    plain = with_user_turn_first(with_tools_as_text(messages, only_stray_results=False))
    return [_merged([*run]) for _, run in groupby(plain, lambda message: message["role"])]


def _paired(results: list[Json], calls: list[Json], calls_by_id: dict[str, Json]) -> Iterator[Json]:
    """`calls` are those of the message just before. A result with no id keeps its place."""
    places = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
    if all("tool_call_id" in result for result in results):
        results = sorted(results, key=lambda r: places.get(r["tool_call_id"], len(calls)))
    for place, result in enumerate(results):
        own = result.get("tool_call_id", "")
        is_in_place = place < len(calls) and calls[place]["id"] in (own, "")
        if own and not is_in_place and (own in calls_by_id or len(calls) > 1):
            call = call_as_text(calls_by_id[own]["function"]) if own in calls_by_id else own
            result = result | {"content": f"In reply to {call:.300}:\n{result['content']}"}
        yield result


def _merged(messages: list[Json]) -> Json:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}
