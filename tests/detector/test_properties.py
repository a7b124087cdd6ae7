import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from breakwatch import BOUNDARY
from breakwatch.detector.prompts.parse.sections import _LANDMARK, _matches
from tests.support.chat import DIALECTS, Chat, prose
from tests.support.log import Log

any_text = st.text(min_size=1, max_size=200).filter(str.strip) | st.sampled_from(["yes", "# Role\nx", "<a>", "```"])


@pytest.mark.parametrize("dialect", DIALECTS)
@given(steps=st.lists(st.tuples(st.integers(0, 2), any_text), min_size=2, max_size=8), usage=st.booleans())
def test_conversations_that_only_append_never_break(dialect, steps, usage):
    log, chats = Log(dialect, usage=usage), [Chat(), Chat(), Chat()]
    for which, text in steps:
        log.send(chats[which].ask(text))
    assert {each["status"] for each in log.verdicts()} <= {"cold", "hit"}


@pytest.mark.parametrize("dialect", DIALECTS)
@given(
    place=st.sampled_from(["read", "search", "write", "Role", "Rules", "Environment", 0, 1, 2]),
    share=st.floats(0, 1),
    insert=st.text("abc XYZ 019é漢", min_size=1, max_size=30).filter(str.strip),
    usage=st.booleans(),
)
def test_one_edit_is_blamed_on_its_section(dialect, place, share, insert, usage):
    log, chat = Log(dialect, usage=usage), Chat()
    for turn in range(3):
        log.send(chat.ask(prose(turn)))
    texts = chat.messages if isinstance(place, int) else chat.tools if place in chat.tools else chat.sections
    at = int(share * len(texts[place]))
    texts[place] = texts[place][:at] + insert + texts[place][at:]
    log.send(chat.ask())
    [finding] = log.verdicts()[-1]["findings"]
    if texts is chat.messages:
        assert finding["cause"] == "history_changed"
        assert f"[{place + (dialect in ('chat', 'azure'))}]" in finding["path"].partition(".")[0]
    else:
        assert finding["section"] == f"{'tools' if texts is chat.tools else 'system'} > {place}"


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["\n", " ", "    ", "\t", "#", "# a", "<a>", "</a>", "```", "~", "`", "x", BOUNDARY])))
def test_the_quick_search_for_landmarks_finds_what_the_plain_one_does(words):
    text = "".join(words)
    assert [each.span() for each in _matches(text)] == [each.span() for each in _LANDMARK.finditer(text)]
