"""Groups of episodes on a text game, played by any OpenAI-compatible server, stored and exported.

pip install textarena openai
python examples/text_game.py MODEL --url http://127.0.0.1:8000/v1
"""

import argparse
import asyncio
import os

from openai import AsyncOpenAI

import stepwell

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
parser.add_argument("--game", default="textarena/GuessTheNumber-v0")
parser.add_argument("--groups", type=int, default=4)
parser.add_argument("--group-size", type=int, default=4)
parser.add_argument("--max-tokens", type=int, default=256)
parser.add_argument("--out", default="text_game", help="the store; run again to finish it")
args = parser.parse_args()

client = AsyncOpenAI(base_url=args.url, api_key=os.environ.get("OPENAI_API_KEY", "none"))


async def policy(batch):
    """One row at a time, for all envs at once. TextArena's observation holds the whole game."""
    messages = [{"role": "user", "content": batch.obs[0]}]
    reply = await client.chat.completions.create(
        model=args.model, messages=messages, max_tokens=args.max_tokens, temperature=1.0
    )
    return [reply.choices[0].message.content or ""]


async def play(pool):
    groups = {"seed": list(range(args.groups)), "group_size": args.group_size}
    async with client:
        return await stepwell.acollect(
            pool, policy, **groups, on_failure="record", store=args.out, resume=True
        )


with stepwell.Pool(args.game, 16, step_timeout=30, reset_timeout=120) as pool:
    store = asyncio.run(play(pool))

store.to_jsonl(f"{args.out}.jsonl")
for group in range(args.groups):
    print(f"group {group}:", [round(e.total_reward, 2) for e in store if e.group == group])
