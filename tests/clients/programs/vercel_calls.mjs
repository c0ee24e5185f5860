// Call one API through the Vercel AI SDK, and print what came back as JSON.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const server = { baseURL: `${process.env.MODELYARD_URL}/v1`, apiKey: process.env.MODELYARD_API_KEY };
const providers = {
  chat: createOpenAI(server).chat,
  responses: createOpenAI(server),
  messages: createAnthropic(server),
};
const common = {
  model: providers[process.argv.at(-1)]("support-bot"),
  prompt: "What is the capital of France?",
  temperature: 0,
  maxOutputTokens: 40,
  providerOptions: { openai: { store: false } },
  telemetry: { isEnabled: false },
};

const plain = await generateText(common);
const withTool = await generateText({
  ...common,
  prompt: "What is the weather in Oslo?",
  tools: {
    get_weather: tool({
      description: "Get the weather in a city.",
      inputSchema: z.object({ city: z.enum(["Oslo"]) }),
      execute: () => "It is sunny.",
    }),
  },
  prepareStep: ({ stepNumber }) => (stepNumber ? { activeTools: [] } : { toolChoice: "required" }),
  stopWhen: stepCountIs(2),
});
const schema = z.object({ city: z.enum(["Paris"]) });
const results = {
  plain: plain.text,
  streamed: await streamText(common).text,
  output_tokens: plain.usage.outputTokens,
  arguments: withTool.steps[0].toolCalls[0].input,
  answer: withTool.text,
  structured: (await generateText({ ...common, output: Output.object({ schema }) })).output,
};
console.log(JSON.stringify(results));
