import asyncio
import sys

import litellm

model, *systems = sys.argv[1:]
markers = [{"location": "message", "role": "system"}, {"location": "message", "index": -1}]
messages = []
for turn, system in enumerate(systems):
    messages.append({"role": "user", "content": f"Question {turn}."})
    request = {"model": model, "messages": [{"role": "system", "content": system}, *messages]}
    if "claude" in model:
        request["cache_control_injection_points"] = markers
    # Its async calls go through another transport.
    response = asyncio.run(litellm.acompletion(**request)) if turn % 2 else litellm.completion(**request)
    messages.append({"role": "assistant", "content": response.choices[0].message.content})
    print(messages[-1]["content"])
