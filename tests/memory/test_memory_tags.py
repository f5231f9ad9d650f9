import pytest
from hypothesis import given
from hypothesis import strategies as st
from pipecat.frames.frames import InterruptionFrame, LLMTextFrame
from pipecat.frames.frames import LLMFullResponseEndFrame as End
from pipecat.frames.frames import LLMFullResponseStartFrame as Start
from pipecat.tests.utils import SleepFrame, run_test

from turntape.bot.memory import TagFilter
from turntape.memory.tags import Tag, TagSplitter, extract_tags

SPEECH_BY_REPLY = {
    "Hi. [MEMORY: Name is Al] Bye.": "Hi.  Bye.",
    "[memory:Likes tea]Hi": "Hi",
    "Hi [ Memory : Likes [green] tea ]!": "Hi !",
    "Hi [[MEMORY: Likes tea]]!": "Hi !",
    "Hi [**MEMORY:** Likes tea]!": "Hi !",
    "Hi. [MEMORY: left open\nand on": "Hi. ",
    "Hi. [MEMO": "Hi. ",
    "See [1], [me] and [memory lane].": "See [1], [me] and [memory lane].",
    "A [m[MEMORY: x] b": "A [m b",
}


def join_speech(pieces):
    return "".join(piece for piece in pieces if isinstance(piece, str))


@given(st.sampled_from(list(SPEECH_BY_REPLY)), st.sets(st.integers(0, 40)))
def test_tags_are_removed_for_any_chunking(reply, offsets):
    splitter = TagSplitter()
    boundaries = [0, *sorted(offsets), None]
    chunks = [reply[boundaries[index] : boundaries[index + 1]] for index in range(len(boundaries) - 1)]
    assert join_speech(piece for chunk in chunks for piece in splitter.feed(chunk)) == SPEECH_BY_REPLY[reply]


@given(st.text().filter(lambda text: "[" not in text))
def test_text_before_bracket_is_not_buffered(text):
    assert join_speech(TagSplitter().feed(text + "[MEM")) == text


def test_only_closed_tags_are_extracted():
    reply = 'Ok. [MEMORY: Has a dog | replaces: "Has no pets"] [[MEMORY: Likes tea]] [MEMORY: Lives in New'
    assert extract_tags(reply) == [Tag("Has a dog", ("Has no pets",)), Tag("Likes tea")]


async def run_filter(*frames):
    sent = [LLMTextFrame(frame) if isinstance(frame, str) else frame for frame in frames]
    received, _ = await run_test(TagFilter(), frames_to_send=sent, start_timeout=60)
    symbols = {Start: "<", End: ">", InterruptionFrame: "!"}
    return "".join(symbols.get(type(frame)) or frame.text for frame in received)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["Hello", " there."], "<Hello there.>"),
        (["Hi.", " [", "MEM", "ORY: Likes", " tea]", "\n"], "<Hi. >"),
        (["Hi. [MEMORY: a] [MEMORY: b].", " More?"], "<Hi. ><More?>"),
        (["[MEMORY: a]", "Hi."], "<Hi.>"),
        (["Hi. [MEMORY: open"], "<Hi. >"),
    ],
)
async def test_filter_emits_responses_without_tags(tokens, expected):
    assert await run_filter(Start(), *tokens, End(), Start(), "Next.", End()) == f"{expected}<Next.>"


async def test_response_ends_when_tag_opens():
    assert await run_filter(Start(), "Hi. [MEMORY:") == "<Hi. >"


async def test_interruption_resets_open_tag():
    output = await run_filter(
        Start(), "[MEMORY: a", SleepFrame(0.05), InterruptionFrame(), SleepFrame(0.05), "Hi."
    )
    assert output.endswith("!Hi.")
