import asyncio
import sys

from agents import Agent, Runner

model, *systems = sys.argv[1:]


async def main():
    items = []
    for turn, system in enumerate(systems):
        agent = Agent(name="helper", model=model, instructions=system)
        result = await Runner.run(agent, [*items, {"role": "user", "content": f"Question {turn}."}])
        items = result.to_input_list()
        print(result.final_output)


asyncio.run(main())
