// Usage: node ai_sdk_task.mjs PROVIDER generate|stream. Prints the final text and the tool inputs as JSON.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, mode] = process.argv.slice(2);
const settings = { baseURL: process.env.BASE_URL, apiKey: process.env.API_KEY };
const models = {
  responses: createOpenAI(settings)("local"),
  chat: createOpenAI(settings).chat("local"),
  messages: createAnthropic(settings)("local"),
};
const cities = [];
const result = await (mode === "stream" ? streamText : generateText)({
  model: models[provider],
  prompt: "Is Oslo colder than Lima?",
  stopWhen: stepCountIs(5),
  maxRetries: 0,
  tools: {
    get_weather: tool({
      description: "Returns the temperature in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async ({ city }) => {
        cities.push(city);
        return `${city}: ${city === "Oslo" ? -3 : 24} degrees`;
      },
    }),
  },
});
console.log(JSON.stringify({ text: await result.text, cities }));
