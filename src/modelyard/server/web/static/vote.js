import { copyButton, element, persistent, post, request, runAction } from "./api.js";

const MAX_TOKENS = 512; // Kept low, because the voter waits for both replies.
const LETTERS = { left: "A", right: "B" };
const $ = (selector) => document.querySelector(selector);
const form = $("#request");
const { model } = form.dataset;
const { text, send, regenerate, next, stop } = form.elements;
const ballot = [...$("#ballot").children];
// All are disabled during any request, so that a slow response cannot arrive in the next battle.
const controls = [...ballot, send, regenerate, next];
const state = persistent(`vote ${model}`, { messages: [], battle: null, votes: 0 });
let controller = null; // It is set while replies are being generated.

// A further turn goes on from the better reply, and after a tie from A.
const continuedSide = () => (state.battle.winner === "right" ? "right" : "left");

function replyCard(side) {
  const { content, finish_reason } = state.battle[side];
  return element("article", { className: "card side", id: side },
    element("header", {}, element("h2", {}, `Reply ${LETTERS[side]} `, element("span", { className: "name" })), copyButton(".text")),
    element("p", { className: "text", tabIndex: 0 }, content),
    element("small", {}, finish_reason === "length" ? "It was cut off at max tokens." : ""));
}

// The cards are made anew for each battle, so that they start at the top.
function renderBattle() {
  const bubble = ({ role, content }) => element("p", { className: `message text ${role}` }, content);
  $("#conversation").replaceChildren(...state.messages.map(bubble));
  $("#battle").replaceChildren(...(state.battle ? Object.keys(LETTERS).map(replyCard) : []));
  $("#introduction").hidden = state.messages.length > 0;
  renderControls();
  $("#conversation").lastElementChild?.scrollIntoView();
}

function renderControls() {
  const { battle, votes } = state;
  const isOpen = Boolean(battle && !battle.winner);
  for (const card of $("#battle").children) {
    card.querySelector(".name").textContent = battle[card.id].release ?? "";
    card.classList.toggle("won", battle.winner === card.id);
  }
  $("#ballot").hidden = regenerate.hidden = !isOpen;
  text.hidden = send.hidden = isOpen || Boolean(controller);
  next.hidden = !battle;
  next.textContent = isOpen ? "Skip" : "Next";
  stop.hidden = !controller;
  send.textContent = battle ? `Continue from ${LETTERS[continuedSide()]}` : "Get two replies";
  text.placeholder = battle ? "Continue this conversation, or press Next for a new one" : "Ask what you would really ask";
  const thanks = battle?.winner && `A was ${battle.left.release}, and B was ${battle.right.release}. You have cast ${votes} ${votes === 1 ? "vote" : "votes"}.`;
  $("#status").textContent = controller ? "Generating both replies…" : thanks || "";
}

// If the request fails, the page goes back to what it showed before.
async function startBattle(messages) {
  controller = new AbortController();
  renderControls();
  await runAction(controls, async () => {
    const body = { model, messages, max_tokens: MAX_TOKENS };
    const battle = await (await post("/api/arena/battles", body, controller.signal)).json();
    Object.assign(state, { messages, battle });
    text.value = "";
  });
  controller = null;
  renderBattle();
  (state.battle?.winner === null ? $("#battle") : text).focus({ preventScroll: true });
}

async function vote(winner) {
  const url = `/api/arena/battles/${state.battle.id}`;
  const response = await post(`${url}/vote`, { winner }).catch((error) => {
    if (error.status !== 409) throw error;
    return request(url); // An earlier vote was counted, and its response was lost.
  });
  const voted = await response.json();
  state.battle.winner = voted.winner;
  for (const side of Object.keys(LETTERS)) state.battle[side].release = voted[side].release;
  state.votes += 1;
  renderControls();
  if (matchMedia("(hover: hover)").matches) text.focus(); // A phone's keyboard would hide the replies.
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const earlier = state.battle ? [...state.messages, { role: "assistant", content: state.battle[continuedSide()].content }] : [];
  startBattle([...earlier, { role: "user", content: text.value }]);
});
regenerate.addEventListener("click", () => startBattle(state.messages));
stop.addEventListener("click", () => controller.abort());
next.addEventListener("click", () => runAction([], () => {
  Object.assign(state, { messages: [], battle: null });
  renderBattle();
  text.focus();
}));
for (const each of ballot) each.addEventListener("click", () => runAction(controls, () => vote(each.value)));

document.addEventListener("keydown", (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.target.matches("textarea:not([hidden]), select"));
  if (isPlain && !$("#ballot").hidden) ballot[Number(event.key) - 1]?.click();
});

renderBattle();
