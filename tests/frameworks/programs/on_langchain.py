import sys

from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

model, *systems = sys.argv[1:]
messages = []
for turn, system in enumerate(systems):
    agent = create_agent(model, system_prompt=system, middleware=[AnthropicPromptCachingMiddleware()])
    messages = agent.invoke({"messages": [*messages, ("user", f"Question {turn}.")]})["messages"]
    print(messages[-1].text)
