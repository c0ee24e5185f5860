// Behaviour shared by every page. Only the playground and the voting page need JavaScript to work.

const root = document.documentElement;

document.querySelector("#theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  root.dataset.theme = theme;
  if (theme === system) localStorage.removeItem("theme");
  else localStorage.theme = theme;
});

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (sends && event.target.matches("[data-enter-sends]")) {
    event.preventDefault();
    event.target.form.elements.send.click();
  }
});

// Arrow keys fire `change` at every step, so keyboard users submit with the button instead.
for (const form of document.querySelectorAll("[data-submit-on-change]")) {
  let byPointer = false;
  form.addEventListener("pointerdown", () => (byPointer = true));
  form.addEventListener("keydown", () => (byPointer = false));
  form.addEventListener("change", () => byPointer && form.submit());
}

document.querySelector("[data-back]")?.addEventListener("click", (event) => {
  if (!document.referrer) return;
  event.preventDefault();
  history.back();
});

// The Clipboard API is missing on plain HTTP, which is how a phone reaches a laptop's server.
document.addEventListener("click", ({ target }) => {
  if (!target.dataset.copy) return;
  getSelection().selectAllChildren(target.closest(`:has(${target.dataset.copy})`).querySelector(target.dataset.copy));
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

document.querySelector("#sign-out")?.addEventListener("submit", () => {
  document.body.dataset.signedOut = "";
  sessionStorage.clear(); // It holds this tab's conversations.
});
