"""A two-round tool call and a structured output, written idiomatically for each client library.

Each flow takes a `FlowContext`, and returns the model's final answer and the extracted `City`.
"""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

# Without these, some libraries contact their vendor's servers on import or on use.
OFFLINE_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "NO_PROXY": "*",
}
WEATHER_QUESTION = "What is the weather in Oslo?"
EXTRACTION_PROMPT = "Lima is the capital of Peru. Give the city."
WEATHER_RESULT = "17 degrees and foggy"
MODEL_NAME = "local-model"


class City(BaseModel):
    """A city."""

    name: str
    country: str


class Place(BaseModel):
    """Get the weather in a city."""

    city: str


WEATHER_FUNCTION = {
    "name": "get_weather",
    "description": Place.__doc__,
    "parameters": Place.model_json_schema(),
}


@dataclass
class FlowContext:
    """The clients for a flow: OpenAI SDK clients for a server or, if `in_process`, surecall clients."""

    client: Any
    async_client: Any
    in_process: bool = False
    requested_cities: list = field(default_factory=list)

    @property
    def connection_options(self):
        return {"base_url": str(self.client.base_url), "api_key": self.client.api_key}

    def get_weather(self, city):
        self.requested_cities.append(city)
        return WEATHER_RESULT

    def create_weather_tool(self):
        """Return a plain function, from which a library derives the tool's name and schema."""

        def get_weather(city: str) -> str:
            """Get the weather in a city."""
            return self.get_weather(city)

        return get_weather


def _run_tool_loop(context, create_completion):
    messages = [{"role": "user", "content": WEATHER_QUESTION}]
    tools = [{"type": "function", "function": WEATHER_FUNCTION}]
    message = create_completion(messages=messages, tools=tools).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        result = context.get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return create_completion(messages=messages, tools=tools).choices[0].message.content


def run_openai_chat(context):
    chat = context.client.chat.completions

    def stream_completion(**request):
        with chat.stream(model=MODEL_NAME, **request) as stream:
            return stream.get_final_completion()

    answer = _run_tool_loop(context, stream_completion)
    parsed = chat.parse(
        model=MODEL_NAME, messages=[{"role": "user", "content": EXTRACTION_PROMPT}], response_format=City
    )
    return answer, parsed.choices[0].message.parsed


def run_openai_responses(context):
    responses = context.client.responses
    request = {"model": MODEL_NAME, "tools": [{"type": "function", **WEATHER_FUNCTION}]}
    items = [{"role": "user", "content": WEATHER_QUESTION}]
    with responses.stream(input=items, **request) as stream:
        output = stream.get_final_response().output
    items += output
    for call in (item for item in output if item.type == "function_call"):
        result = context.get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    answer = responses.create(input=items, **request).output_text
    return answer, responses.parse(model=MODEL_NAME, input=EXTRACTION_PROMPT, text_format=City).output_parsed


def run_anthropic(context, stream=False):
    from anthropic import Anthropic, beta_tool

    client = Anthropic(
        base_url=str(context.client.base_url).removesuffix("v1/"),
        api_key=context.client.api_key,
        http_client=context.client.http_client if context.in_process else None,
    )
    request = {"model": MODEL_NAME, "max_tokens": 256}
    # The runner first sends `thread`, and must fall back to sending the full conversation.
    runner = client.beta.messages.tool_runner(
        **request,
        tools=[beta_tool(context.create_weather_tool())],
        messages=[{"role": "user", "content": WEATHER_QUESTION}],
        stream=stream,
    )
    answer = runner.until_done().content[0].text
    parsed = client.messages.parse(
        **request, messages=[{"role": "user", "content": EXTRACTION_PROMPT}], output_format=City
    )
    return answer, parsed.parsed_output


def run_anthropic_streamed(context):
    return run_anthropic(context, stream=True)


def run_langchain(context, **settings):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    if context.in_process:
        settings |= {
            "http_client": context.client.http_client,
            "http_async_client": context.async_client.http_client,
        }
    llm = ChatOpenAI(model=MODEL_NAME, **context.connection_options, **settings)
    state = create_agent(llm, [context.create_weather_tool()]).invoke(
        {"messages": [("user", WEATHER_QUESTION)]}
    )
    return state["messages"][-1].text, llm.with_structured_output(City).invoke(EXTRACTION_PROMPT)


def run_langchain_responses(context):
    return run_langchain(context, use_responses_api=True, streaming=True)


def run_llamaindex(context):
    from llama_index.core import PromptTemplate
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    clients = {"openai_client": context.client, "async_openai_client": context.async_client}
    llm = OpenAILike(
        model=MODEL_NAME,
        api_base=context.connection_options["base_url"],
        api_key=context.client.api_key,
        is_chat_model=True,
        is_function_calling_model=True,
        timeout=600,
        **(clients if context.in_process else {}),
    )

    async def run_agent():
        return str(await FunctionAgent(tools=[context.create_weather_tool()], llm=llm).run(WEATHER_QUESTION))

    return asyncio.run(run_agent()), llm.structured_predict(City, PromptTemplate(EXTRACTION_PROMPT))


def run_pydantic_ai(context, model_class_name="OpenAIResponsesModel"):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, model_class_name)(
        MODEL_NAME, provider=OpenAIProvider(openai_client=context.async_client)
    )

    async def run_agent():
        async with Agent(model, tools=[context.create_weather_tool()]).run_stream(WEATHER_QUESTION) as stream:
            answer = await stream.get_output()
        return answer, (await Agent(model, output_type=City).run(EXTRACTION_PROMPT)).output

    return asyncio.run(run_agent())


def run_pydantic_ai_chat(context):
    return run_pydantic_ai(context, "OpenAIChatModel")


def run_agents(context, model_class_name="OpenAIResponsesModel"):
    import agents as sdk

    sdk.set_tracing_disabled(True)
    model = getattr(sdk, model_class_name)(MODEL_NAME, context.async_client)

    async def run_agent():
        weather_agent = sdk.Agent(
            "weather", model=model, tools=[sdk.function_tool(context.create_weather_tool())]
        )
        result = sdk.Runner.run_streamed(weather_agent, WEATHER_QUESTION)
        async for _ in result.stream_events():
            pass
        extracted = await sdk.Runner.run(
            sdk.Agent("cities", model=model, output_type=City), EXTRACTION_PROMPT
        )
        return result.final_output, extracted.final_output

    return asyncio.run(run_agent())


def run_agents_chat(context):
    return run_agents(context, "OpenAIChatCompletionsModel")


def run_instructor(context):
    """Instructor has no tool loop: `response_model` acts as the tool, and this flow sends the result."""
    from instructor import from_openai

    client = from_openai(context.client)
    messages = [{"role": "user", "content": WEATHER_QUESTION}]
    arguments, completion = client.create_with_completion(
        model=MODEL_NAME, messages=messages, response_model=Place
    )
    message = completion.choices[0].message
    weather = context.get_weather(arguments.city)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": weather}
    completion = client.create(
        model=MODEL_NAME, messages=[*messages, message.to_dict(), result], response_model=None
    )
    city = client.create(
        model=MODEL_NAME, messages=[{"role": "user", "content": EXTRACTION_PROMPT}], response_model=City
    )
    return completion.choices[0].message.content, city


def run_litellm(context):
    from litellm import completion

    def create_completion(**request):
        client = {"client": context.client} if context.in_process else {}
        return completion(f"openai/{MODEL_NAME}", **context.connection_options, **client, **request)

    answer = _run_tool_loop(context, create_completion)
    extraction = create_completion(
        messages=[{"role": "user", "content": EXTRACTION_PROMPT}], response_format=City
    )
    return answer, City.model_validate_json(extraction.choices[0].message.content)


FLOWS = {
    "openai_chat": run_openai_chat,
    "openai_responses": run_openai_responses,
    "anthropic": run_anthropic,
    "anthropic_streamed": run_anthropic_streamed,
    "langchain": run_langchain,
    "langchain_responses": run_langchain_responses,
    "llamaindex": run_llamaindex,
    "pydantic_ai": run_pydantic_ai,
    "pydantic_ai_chat": run_pydantic_ai_chat,
    "agents": run_agents,
    "agents_chat": run_agents_chat,
    "instructor": run_instructor,
    "litellm": run_litellm,
}
