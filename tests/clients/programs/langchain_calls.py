"""Call one API through LangChain, and print what came back as JSON."""

import json
import os
import sys
from typing import Literal

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

url, api = os.environ["MODELYARD_URL"], sys.argv[1]
common = {"model": "support-bot", "api_key": os.environ["MODELYARD_API_KEY"], "max_tokens": 40}
if api == "messages":
    model = ChatAnthropic(base_url=url, temperature=0, **common)
else:
    is_responses = api == "responses"
    model = ChatOpenAI(
        base_url=f"{url}/v1", use_responses_api=is_responses, temperature=0, **common
    )


class Capital(BaseModel):
    city: Literal["Paris"]


@tool
def get_weather(city: Literal["Oslo"]) -> str:
    """Get the weather in a city."""
    return "It is sunny."


question = "What is the capital of France?"
plain = model.invoke(question)
chat = [HumanMessage("What is the weather in Oslo?")]
call = model.bind_tools([get_weather], tool_choice="get_weather").invoke(chat)
answer = model.invoke([*chat, call, get_weather.invoke(call.tool_calls[0])])
results = {
    "plain": plain.text,
    "streamed": "".join(chunk.text for chunk in model.stream(question)),
    "output_tokens": plain.usage_metadata["output_tokens"],
    "arguments": call.tool_calls[0]["args"],
    "answer": answer.text,
    "structured": model.with_structured_output(Capital).invoke(question).model_dump(),
}
print(json.dumps(results))
