"""Public bug reports, rebuilt from their descriptions with our own text. The labels are a model's."""

from tests.support.chat import MARK, Chat, prose
from tests.support.log import Log
from tests.support.reads import with_reads

GATEWAY = "https://gateway.example/v1/chat/completions"


def _requests(log):
    return enumerate(line["request"] for line in log.lines)


def state_among_the_system_messages():
    """MoonlightByte/NeverEndingQuest#421"""
    log = with_reads([0, 0, 0], model="gpt-5.6")
    for turn, request in _requests(log):
        request["messages"].insert(1, {"role": "system", "content": f"## Party\n{prose(('party', turn), 60)}"})
    return log


def chance_misses_under_a_steady_key():
    """openai/codex#30425"""
    return with_reads([0, None, 0], "responses", each=lambda chat, turn: chat.extra.update(prompt_cache_key="k") or {})


def a_restart_makes_a_new_key():
    """sernote/audit-prompt-caching#14"""
    return with_reads(
        [0, None, 0], "responses", each=lambda chat, turn: chat.extra.update(prompt_cache_key=f"run{turn // 2}") or {}
    )


def a_block_leaves_the_first_message():
    """Vizards/deepseek-v4-for-copilot#25"""
    log = with_reads(
        [0, None, 640],
        model="deepseek-chat",
        each=lambda chat, turn: {"url": "https://api.deepseek.com/chat/completions"},
    )
    for turn, request in _requests(log):
        skills = f"<skills>\n{prose('skills', 200)}\n</skills>\n" * (turn < 2)
        request["messages"][0]["content"] = f"{prose('head')}\n{skills}{prose('tail', 800)}"
    return log


def a_library_drops_the_cache_points():
    """vercel/ai#14808"""
    log = Log("converse")
    log.talk(3, Chat(marked=False))
    return log


def _claude_behind_a_gateway(usages):
    log = with_reads([0] * len(usages), model="claude-sonnet-4-6", each=lambda chat, turn: {"url": GATEWAY})
    for line, usage in zip(log.lines, usages, strict=True):
        line["response"]["usage"].pop("prompt_tokens_details")
        line["response"]["usage"] |= usage
        for message in (line["request"]["messages"][0], line["request"]["messages"][-1]):
            message["content"] = [{"type": "text", "text": message["content"], "cache_control": MARK}]
    return log


def a_gateway_drops_every_marker():
    """Portkey-AI/gateway#1191"""
    return _claude_behind_a_gateway([{}] * 3)


def a_gateway_drops_the_markers_on_messages():
    """maximhq/bifrost#7336"""
    figures = [(0, 2900), (2900, 0), (2900, 0)]
    return _claude_behind_a_gateway(
        [{"cache_read_input_tokens": read, "cache_creation_input_tokens": write} for read, write in figures]
    )


def screenshots_in_marked_results_are_not_written():
    """anthropics/claude-quickstarts#265"""
    log, chat, history = Log(), Chat().ask(), []
    for turn in range(4):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": f"QUJ{turn}"}}
        call = {"type": "tool_use", "id": f"toolu_screenshot_{turn}", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": [image]}
        history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        body = chat.body()
        body["messages"] += [*history[:-1], {"role": "user", "content": [{**result, "cache_control": MARK}]}]
        log.send(chat.copy(), body=body, usage=(3900 + 1500 * turn, 2350 * bool(turn), 50 if turn else 2350))
    return log


def a_gateway_hoists_system_messages():
    """BerriAI/litellm#42126"""
    log = with_reads([0, 0, 0], model="gemini-2.5-pro", each=lambda chat, turn: {"url": GATEWAY})
    for turn, request in _requests(log):
        for earlier in range(turn, 0, -1):
            request["messages"].insert(1 + 2 * earlier, {"role": "system", "content": f"Reminder {earlier}."})
    return log


def a_template_drops_reasoning_at_a_new_question():
    """earendil-works/pi#3165"""
    log = with_reads(
        [0, 2300],
        model="gemma-4",
        sizes=[9000, 9400],
        each=lambda chat, turn: {"url": "http://localhost:8080/v1/chat/completions"},
    )
    call = {"id": "call_0123456789ab", "function": {"name": "read", "arguments": "{}"}}
    work = [
        {"role": "assistant", "reasoning_content": prose("thought", 900), "tool_calls": [call]},
        {"role": "tool", "content": prose("file", 900)},
    ]
    for _, request in _requests(log):
        request["messages"][2:2] = work
    return log
