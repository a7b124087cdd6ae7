import asyncio
import sys

from pydantic_ai import Agent

model, *systems = sys.argv[1:]
agent = Agent(model, model_settings={"anthropic_cache": True, "anthropic_cache_instructions": True})


async def main():
    history = []
    for turn, system in enumerate(systems):
        result = await agent.run(f"Question {turn}.", instructions=system, message_history=history)
        history = result.all_messages()
        print(result.output)


asyncio.run(main())
