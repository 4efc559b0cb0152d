// An answer as plain data, built from a stream's events.

const RECENT_ROUNDS = 8; // the depth that is shown is their mean
const ENDINGS = {
  length: "cut off at the token limit",
  full: "cut off: the context is full. Delete messages, or start a new chat",
  stopped: "stopped",
  interrupted: "interrupted",
};

// `others` are the earlier answers to the same question.
export function newAnswer(others = []) {
  // `runs` are stretches of the text with one draft source: [{end, source}].
  const section = () => ({ text: "", runs: [] });
  return { role: "assistant", reasoning: section(), content: section(), bySource: {}, depths: [], others };
}

// The answer and its earlier ones, oldest first.
export const versions = ({ others = [], ...answer }) => [...others, answer];

// The one that stands for them all is the last. There is none if the list is empty.
export const ofVersions = (list) => list.slice(-1).map((last) => ({ ...last, others: list.slice(0, -1) }));

export const isEmpty = ({ reasoning, content }) => !reasoning.text && !content.text;

export function nTokens({ timings }) {
  return timings.cache_n + timings.prompt_n + timings.predicted_n;
}

export function addEvent(answer, event) {
  const { delta, drafts, finish_reason } = event.choices[0];
  answer.reasoning.text += delta.reasoning_content ?? "";
  answer.content.text += delta.content ?? "";
  answer.timings = event.timings ?? answer.timings;
  answer.progress = event.prompt_progress ?? answer.progress;
  answer.warnings = event.warnings;
  answer.ending = finish_reason;
  if (!drafts || finish_reason) return;
  answer.depths = [...answer.depths, drafts.drafted].slice(-RECENT_ROUNDS);
  for (const { text, source, section } of drafts.tokens) {
    const runs = answer[section].runs;
    const last = runs.at(-1);
    if (last?.source === source) last.end += text.length;
    else runs.push({ end: (last?.end ?? 0) + text.length, source });
    if (source) answer.bySource[source] = (answer.bySource[source] ?? 0) + 1;
  }
}

export function figures({ timings, progress, depths, ending, warnings = [] }) {
  const shown = [];
  if (timings?.predicted_n) {
    const depth = depths.reduce((sum, n) => sum + n, 0) / Math.max(1, depths.length);
    shown.push(`${timings.predicted_per_second.toFixed(1)} tokens/s`, `depth ${depth.toFixed(1)}`);
    shown.push(`${timings.predicted_n} tokens`);
    if (timings.draft_n) shown.push(`${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted`);
  } else if (!ending) {
    shown.push(progress ? `prefill: ${progress.processed} of ${progress.total} tokens` : "waiting for the model");
  }
  return [...shown, ...(ENDINGS[ending] ? [ENDINGS[ending]] : []), ...warnings];
}
