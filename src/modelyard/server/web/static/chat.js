import { button, copyButton, element, persistent, post, runAction, serverSentEvents, showProblem } from "./api.js";

const form = document.querySelector("#request");
const conversation = document.querySelector("#conversation");
const { model, task, url } = form.dataset;
const { text, system, temperature, tokens, send, stop, clear } = form.elements;
// `user` keeps a conversation on one release during a canary.
const state = persistent(`playground ${model}`, { turns: [], fields: {}, user: `playground-${Math.random()}` });
const ENDINGS = {
  open: "It was interrupted before it finished.",
  stopped: "You stopped it before it finished.",
  length: "It was cut off at max tokens.",
  content_filter: "The provider's content filter cut it off.",
};
let controller = null; // It is set while a reply is being generated.

function buildRequest(earlier, prompt) {
  const messages = [
    ...(system?.value ? [{ role: "system", content: system.value }] : []),
    ...earlier.flatMap((turn) => [{ role: "user", content: turn.prompt }, { role: "assistant", content: turn.reply }]),
    { role: "user", content: prompt },
  ];
  return {
    model,
    user: state.user,
    stream: true,
    stream_options: { include_usage: true },
    temperature: temperature.value ? Number(temperature.value) : null,
    max_tokens: Number(tokens.value) || null,
    ...(task === "chat" ? { messages } : { prompt }),
  };
}

// A thumb counts for the release, so it is offered only for what the release itself would say.
function feedbackButtons(turn) {
  if (turn.hasOwnSettings || !turn.id || ["open", "stopped"].includes(turn.ending)) return [];
  const buttons = [["up", "Good"], ["down", "Bad"]].map(([thumb, label]) => {
    const vote = () => runAction([], async () => {
      await post("/api/arena/feedback", { reply: turn.id, thumb });
      turn.thumb = thumb;
      for (const each of buttons) each.ariaPressed = each.value === thumb;
    });
    return button(label, vote, { value: thumb, ariaPressed: turn.thumb === thumb });
  });
  return buttons;
}

function footer(turn, isLast) {
  const warnings = [
    ENDINGS[turn.ending],
    turn.wasTruncated && "The prompt was too long, so the model saw only part of it.",
  ].filter(Boolean);
  const caption = turn.hasOwnSettings ? `${turn.caption}. It used your settings, so it cannot be rated.` : turn.caption;
  return [
    ...warnings.map((warning) => element("p", { className: "warn small" }, warning)),
    element("div", { className: "row" },
      ...feedbackButtons(turn),
      copyButton(".reply"),
      ...(isLast ? [button("Regenerate", regenerate)] : []),
      element("small", {}, caption)),
  ];
}

function render() {
  conversation.replaceChildren(...state.turns.flatMap((turn) => {
    const isLast = turn === state.turns.at(-1);
    return [
      element("p", { className: "message user text" }, turn.prompt),
      element("div", { className: "message" },
        element("p", { className: "text quiet reasoning" }, turn.reasoning),
        element("p", { className: "text reply" }, turn.reply),
        ...(isLast && controller ? [] : footer(turn, isLast))),
    ];
  }));
  conversation.ariaBusy = Boolean(controller);
  stop.hidden = !controller;
  send.hidden = Boolean(controller);
  scrollTo(0, document.body.scrollHeight);
}

async function streamReply(turn, body) {
  const started = performance.now();
  const response = await post(url, body, controller.signal);
  turn.id = response.headers.get("x-modelyard-reply");
  turn.caption = response.headers.get("x-modelyard-release");
  const bubble = conversation.lastElementChild;
  for await (const { choices: [choice], usage, truncated } of serverSentEvents(response)) {
    const isAtEnd = innerHeight + scrollY >= document.body.scrollHeight - 60;
    bubble.querySelector(".reasoning").textContent = turn.reasoning += choice?.delta?.reasoning_content ?? "";
    bubble.querySelector(".reply").textContent = turn.reply += choice?.delta?.content ?? choice?.text ?? "";
    turn.ending = choice?.finish_reason ?? turn.ending;
    turn.wasTruncated ||= Boolean(truncated);
    if (usage) turn.caption += `, ${usage.completion_tokens} tokens in ${((performance.now() - started) / 1000).toFixed(1)} s`;
    if (isAtEnd) scrollTo(0, document.body.scrollHeight);
  }
}

// Reply to `prompt` after the `earlier` turns. Return false, and change nothing, if it is refused.
async function generate(earlier, prompt) {
  const before = state.turns;
  const hasOwnSettings = Boolean(system?.value || temperature.value);
  const turn = { prompt, reply: "", reasoning: "", caption: "", ending: "open", hasOwnSettings };
  state.turns = [...earlier, turn];
  controller = new AbortController();
  render();
  await runAction([send, clear], () => streamReply(turn, buildRequest(earlier, prompt)));
  if (controller.signal.aborted && turn.ending === "open") turn.ending = "stopped";
  if (!turn.caption) state.turns = before;
  controller = null;
  render();
  if (matchMedia("(hover: hover)").matches) text.focus(); // A phone's keyboard would hide the reply.
  return Boolean(turn.caption);
}

function regenerate() {
  if ([temperature, tokens].every((field) => field.reportValidity())) {
    generate(state.turns.slice(0, -1), state.turns.at(-1).prompt);
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const prompt = text.value;
  text.value = state.fields.text = "";
  form.querySelector("details").open = false;
  if (!(await generate(state.turns, prompt))) text.value ||= prompt;
});

// A browser cannot point at a field inside closed settings, so open them and say what is wrong.
form.addEventListener("invalid", ({ target }) => {
  if (target === text) return;
  target.closest("details").open = true;
  showProblem(`${target.labels[0].firstChild.textContent}: ${target.validationMessage}`);
}, { capture: true });

form.addEventListener("input", ({ target }) => (state.fields[target.name] = target.value));
stop.addEventListener("click", () => controller.abort());
clear.addEventListener("click", () => {
  state.turns = [];
  showProblem("");
  render();
  text.focus();
});

for (const [name, value] of Object.entries(state.fields)) if (form.elements[name]) form.elements[name].value = value;
render();
