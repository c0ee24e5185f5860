import { element, post, runAction } from "./api.js";

const form = document.querySelector("#request");
const { model, task, url } = form.dataset;
const { text, query, image, send } = form.elements;
const lines = () => text.value.split("\n").filter((line) => line.trim());

function scoreTable(caption, rows) {
  const values = rows.map(([, score]) => score);
  const [min, max] = [Math.min(0, ...values), Math.max(1, ...values)];
  const row = ([label, score]) => element("tr", {},
    element("td", { className: "text" }, label),
    element("td", {}, element("progress", { value: (score - min) / (max - min), ariaHidden: true })),
    element("td", { className: "number" }, score.toFixed(3)));
  return [element("h3", {}, caption), element("table", {}, ...rows.map(row))];
}

function highlightEntities(input, entities) {
  const codePoints = Array.from(input); // Entity offsets count code points.
  const parts = [];
  let offset = 0;
  for (const { label, start, end, score } of entities) {
    const mark = element("mark", { title: `${label}, ${score.toFixed(2)}` }, codePoints.slice(start, end).join(""));
    mark.dataset.label = label;
    parts.push(codePoints.slice(offset, start).join(""), mark);
    offset = end;
  }
  const count = element("h3", {}, entities.length === 1 ? "1 entity" : `${entities.length} entities`);
  return [count, element("p", { className: "text" }, ...parts, codePoints.slice(offset).join(""))];
}

function cosine(a, b) {
  const dot = (x, y) => x.reduce((sum, value, n) => sum + value * y[n], 0);
  return dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function truncationWarning(reply) {
  const items = TASKS[task] === asJson ? [] : reply.data ?? reply.results;
  const cut = items.filter((item) => item.truncated).map((item) => item.index + 1).sort((a, b) => a - b);
  const which = items.length > 1 ? `text number ${cut.join(" and ")}` : "the text";
  const warning = `The model saw only the first part of ${which}, which is over its length limit.`;
  return cut.length ? [element("p", { className: "notice" }, warning)] : [];
}

const ranked = (scores) => Object.entries(scores).sort((a, b) => b[1] - a[1]);

const asJson = [
  () => JSON.parse(text.value),
  (reply) => [element("pre", { className: "text" }, JSON.stringify(reply, null, 2))],
];

// Each task has a function that builds its request, and one that renders its response.
const TASKS = {
  entities: [
    () => ({ model, input: [text.value] }),
    ({ data }, { input }) => highlightEntities(input[0], data[0].entities),
  ],
  classify: [
    () => ({ model, input: [text.value] }),
    ({ data }) => scoreTable(data[0].label, ranked(data[0].scores)),
  ],
  classify_image: [
    async () => ({ model, input: [await dataUrl(image.files[0])] }),
    ({ data }) => scoreTable(data[0].label, ranked(data[0].scores).slice(0, 10)),
  ],
  rerank: [
    () => ({ model, query: query.value, documents: lines() }),
    ({ results }, { documents }) =>
      scoreTable("Ranked by relevance", results.map((each) => [documents[each.index], each.relevance_score])),
  ],
  embed: [
    () => ({ model, input: lines() }),
    ({ data }, { input }) => scoreTable(
      `Cosine similarity to the first text, in ${data[0].embedding.length} dimensions`,
      data.map((each) => [input[each.index], cosine(data[0].embedding, each.embedding)])),
  ],
  flow: asJson,
  tensor: asJson,
};

form.addEventListener("submit", (event) => {
  event.preventDefault();
  runAction([send], async () => {
    document.querySelector("#result").replaceChildren(); // An error must not stand beside an old result.
    const [makeRequest, render] = TASKS[task];
    const request = await makeRequest();
    const started = performance.now();
    const response = await post(url, request);
    const caption = `${response.headers.get("x-modelyard-release")}, in ${Math.round(performance.now() - started)} ms`;
    const reply = await response.json();
    const parts = [...truncationWarning(reply), ...render(reply, request), element("small", {}, caption)];
    document.querySelector("#result").replaceChildren(element("div", { className: "card" }, ...parts));
    document.querySelector("#result").scrollIntoView({ block: "nearest" });
  });
});
