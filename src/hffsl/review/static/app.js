// Submits forms without a page load, keeps the page current, and handles the keyboard.
// All markup comes from the server's templates; this file inserts only text.

const POLL_MILLISECONDS = 2000;
const TOAST_MILLISECONDS = 10000;
const select = (selector) => document.querySelector(selector);
const getRows = () => [...document.querySelectorAll(".row:not([hidden])")];

let queue = Promise.resolve(); // Actions run in order, while the user goes on to the next row.
let pendingCount = 0;
let actionCount = 0;
let lastHtml = "";
let toastTimer;

function showToast({ message, undo }, isError = false) {
  const toast = select("#toast");
  const button = toast.querySelector("button");
  toast.querySelector("span").textContent = message[0].toUpperCase() + message.slice(1);
  toast.classList.toggle("bad", isError);
  toast.hidden = false;
  button.hidden = !undo;
  button.onclick = () => {
    button.hidden = true;
    sendAction(undo, new FormData());
  };
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_MILLISECONDS);
}

function selectRow(row, { scroll = true } = {}) {
  select(".row.selected")?.classList.remove("selected");
  row?.classList.add("selected");
  if (scroll) row?.scrollIntoView({ block: "nearest" });
}

function isUserBusy() {
  const isEdited = (input) => (input.type === "checkbox"
    ? input.checked !== input.defaultChecked
    : input.value !== input.defaultValue);
  return select("dialog[open]") || [...document.querySelectorAll("main input")].some(isEdited);
}

// The user may have changed a later row while an action was running.
function copyCheckboxes(source, target) {
  const getBoxes = (root) => [...root.querySelectorAll(".row [type=checkbox]")];
  const cleared = new Set(getBoxes(source).filter((box) => !box.checked).map((box) => box.value));
  for (const box of getBoxes(target)) box.checked = !cleared.has(box.value);
}

async function refreshPage({ isForced = false } = {}) {
  const countAtStart = actionCount;
  const response = await fetch(location.href).catch(() => null);
  select("#offline").hidden = Boolean(response);
  const html = await response?.text();
  const isStale = pendingCount || countAtStart !== actionCount || select("#label-dialog[open]");
  if (!html || isStale || (!isForced && (html === lastHtml || isUserBusy()))) return;
  lastHtml = html;
  const page = new DOMParser().parseFromString(html, "text/html");
  if (!page.querySelector("main")) return;
  const selected = select(".row.selected");
  const index = getRows().indexOf(selected);
  for (const selector of select("main[data-static]") ? ["nav"] : ["nav", "main"]) {
    const [current, next] = [select(selector), page.querySelector(selector)];
    if (isForced || current.sourceHtml !== next.outerHTML) {
      next.sourceHtml = next.outerHTML;
      copyCheckboxes(current, next);
      current.replaceWith(next);
    }
  }
  const rows = getRows();
  const row = rows.find(({ id }) => id === selected?.id) ?? rows[Math.max(0, index)] ?? rows.at(-1);
  selectRow(row, { scroll: false });
}

async function postForm(url, body, target) {
  const response = await fetch(url, { method: "POST", body }).catch(() => {
    throw new Error("the connection is lost");
  });
  if (response.ok && target) {
    target.innerHTML = await response.text();
    return null;
  }
  const result = await response.json().catch(() => ({ message: `the request failed: ${response.statusText}` }));
  if (!response.ok) throw new Error(result.message);
  return result;
}

function sendAction(url, body, { form, target } = {}) {
  pendingCount += 1;
  actionCount += 1;
  document.body.classList.add("busy");
  queue = queue.then(async () => {
    let isSuccess = true;
    try {
      const result = await postForm(url, body, target);
      form?.closest("dialog")?.close();
      if (result?.location && !body.has("stay")) {
        sessionStorage.setItem("toast", JSON.stringify(result));
        location.assign(result.location);
        return;
      }
      if (result) showToast(result);
    } catch (error) {
      isSuccess = false;
      const dialog = form?.closest("dialog");
      if (dialog) dialog.querySelector("[role=alert]").textContent = error.message;
      else showToast({ message: error.message }, true);
      if (form?.hidden) {
        form.hidden = false;
        selectRow(form);
      }
      target?.replaceChildren();
    }
    pendingCount -= 1;
    await refreshPage({ isForced: isSuccess });
    document.body.classList.toggle("busy", pendingCount > 0);
  });
}

function askForLabel({ prompt, default: value }) {
  const dialog = select("#label-dialog");
  const input = dialog.querySelector("input");
  dialog.querySelector("h2").textContent = prompt;
  input.value = value;
  dialog.returnValue = "";
  dialog.showModal();
  input.select();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "save" ? input.value : null);
  });
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post") return;
  event.preventDefault();
  const body = new FormData(form, submitter);
  if (submitter?.dataset.prompt) {
    const label = await askForLabel(submitter.dataset);
    if (label === null) return;
    body.set("label", label);
  }
  if (form.matches(".row")) {
    const rows = getRows();
    const index = rows.indexOf(form);
    form.hidden = true;
    selectRow(rows[index + 1] ?? rows[index - 1]);
  }
  const url = submitter?.getAttribute("formaction") ?? form.action;
  sendAction(url, body, { form, target: submitter ? null : select(form.dataset.target ?? "none") });
});

document.addEventListener("change", ({ target }) => {
  if (target.files?.length && target.form.matches("[data-automatic]")) target.form.requestSubmit();
});

document.addEventListener("input", async ({ target }) => {
  if (!target.list) return;
  const response = await fetch(`/class-names?${new URLSearchParams({ q: target.value })}`);
  target.list.replaceChildren(...(await response.json()).map((name) => new Option("", name)));
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-close]")) target.closest("dialog").close();
  const row = target.closest(".row");
  if (row && !row.hidden) selectRow(row, { scroll: false });
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("main input[type=search]") || select("dialog[open]");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const [rows, selected] = [getRows(), select(".row.selected")];
  const step = { j: 1, k: -1 }[key];
  if (step) selectRow(rows[rows.indexOf(selected) + step] ?? selected);
  const button = key === "u"
    ? select("#toast:not([hidden]) button:not([hidden])")
    : selected?.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (button && !event.repeat) {
    event.preventDefault(); // The key must not be typed into a dialog that the button opens.
    button.click();
  }
});

// A page from the back/forward cache has the state of an unfinished action.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

for (const element of [select("nav"), select("main")]) element.sourceHtml = element.outerHTML;
const storedToast = sessionStorage.getItem("toast");
if (storedToast) showToast(JSON.parse(storedToast));
sessionStorage.removeItem("toast");
selectRow(getRows()[0], { scroll: false });
(async () => {
  for (;;) {
    const delay = select("[aria-busy]") ? POLL_MILLISECONDS / 5 : POLL_MILLISECONDS;
    await new Promise((resolve) => setTimeout(resolve, delay));
    if (!document.hidden && !pendingCount) await refreshPage();
  }
})();
