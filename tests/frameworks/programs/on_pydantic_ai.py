import sys

from pydantic_ai import Agent

model, *systems = sys.argv[1:]
agent, history = Agent(model, model_settings={"anthropic_cache": True, "anthropic_cache_instructions": True}), []
for turn, system in enumerate(systems):
    result = agent.run_sync(f"Question {turn}.", instructions=system, message_history=history)
    history = result.all_messages()
    print(result.output)
