// Streams a tool call and its follow-up through each API, and prints the SDK's text and usage.
const { streamText, tool, stepCountIs } = require("ai");
const { createOpenAI } = require("@ai-sdk/openai");
const { createAnthropic } = require("@ai-sdk/anthropic");
const { z } = require("zod");

const [api, baseURL, session] = process.argv.slice(2);
const settings = { baseURL, apiKey: "sk-vercel-0123456789", headers: { "X-Tapes-Session": session } };
const model = {
  chat: () => createOpenAI(settings).chat("gpt-4o"),
  responses: () => createOpenAI(settings).responses("gpt-4o"),
  messages: () => createAnthropic(settings)("claude-haiku-4-5"),
}[api]();
const get_capital = tool({ inputSchema: z.object({ country: z.string() }), execute: async () => "Paris" });

const result = streamText({
  model,
  system: session,
  prompt: "Which capital has France?",
  tools: { get_capital },
  stopWhen: stepCountIs(2),
  maxRetries: 0,
});
Promise.all([result.text, result.totalUsage]).then(([text, usage]) => console.log(JSON.stringify({ text, usage })));
