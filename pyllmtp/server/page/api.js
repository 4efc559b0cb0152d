// Calls to the server. Paths are relative, so the page also works under --api-prefix.

import { setting } from "./settings.js";

const UNREACHABLE = "Can't reach the server. Check that it is running, and try again.";
const FULL = "The chat does not fit the model's context. Shorten it, delete messages, or start a new chat.";

export class ServerError extends Error {
  constructor(error, status) {
    const isFull = error?.type === "exceed_context_size_error";
    const sizes = `It has ${error?.n_prompt_tokens} tokens, and the context ${error?.n_ctx}.`;
    super(isFull ? `${FULL} ${sizes}` : (error?.message ?? `The server answered ${status}. Try again.`));
    this.status = status;
  }
}

function unreachable() {
  throw new ServerError({ message: UNREACHABLE });
}

async function call(path, body, signal) {
  const key = setting("key").trim();
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header cannot hold all of Unicode
  const headers = key ? { authorization: `Bearer ${bytes}` } : {};
  const how = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const reply = await fetch(path, { ...how, headers, signal }).catch(unreachable);
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null); // a proxy may answer with HTML
  throw new ServerError(refusal?.error, reply.status);
}

export async function ask(path, body) {
  return (await call(path, body)).json().catch(unreachable);
}

// Yields the server-sent events of one answer.
export async function* streamChat(request, signal) {
  const extras = { stream: true, return_drafts: true, timings_per_token: true, return_progress: true };
  const reply = await call("v1/chat/completions", { ...request, ...extras }, signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) unreachable();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error);
      yield event;
    }
  }
}
