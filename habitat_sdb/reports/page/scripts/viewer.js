// The episode viewer: it shows a state, and turns clicks and keys into the next one.

const LIST_KEYS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
let shown;
// What the last change adjusted, such as the step or the search.
let adjusting;

function show(state) {
  const before = shown;
  shown = viewOf(state);
  byId("missing").textContent = "";
  showFilters(shown, before);
  showList(shown, before);
  showHeading(shown, before);
  byId("walks").replaceChildren(...shown.runs.map((run) => walkPanel(shown, run)));
  showMap(shown);
}

/** Changes the state a little, as for a step or a typed letter. The browser's Back undoes a series of one kind. */
function adjust(changes) {
  const before = shown.state;
  const [kind] = Object.keys(changes);
  show({ ...before, ...changes });
  if (addressOf(shown.state) === addressOf(before)) return;
  if (kind === adjusting) replaceAddress(shown.state);
  else pushAddress(before, shown.state);
  adjusting = kind;
}

/** Changes the state, so that the browser's Back undoes it. */
function visit(changes) {
  const before = shown.state;
  show({ ...before, ...changes });
  pushAddress(before, shown.state);
  adjusting = undefined;
}

function showHeading(view, before) {
  const { episode, step, endStep, parting } = view;
  if (episode !== before?.episode || view.state.hide !== before.state.hide) {
    byId("episode-name").textContent = `${episode.id} in ${episode.house}`;
    byId("instruction").textContent = episode.text;
    byId("step-buttons").replaceChildren(...Array.from({ length: endStep + 1 }, (_, own) => stepButton(view, own)));
    const saveButtons = figureButtons(`routes-${episode.id}`, () => routeFile(view));
    byId("save-route").replaceChildren("Save the routes:", ...saveButtons);
    byId("parting").hidden = !parting;
    byId("parting").textContent = parting ? `The runs part at step ${parting.step + 1}` : "";
  }
  byId("step-buttons").querySelector("[aria-current]")?.removeAttribute("aria-current");
  byId("step-buttons").children[step].ariaCurrent = "step";
  byId("where").textContent = step < endStep ? `Step ${step + 1} of ${endStep}` : "The end";
  // A disabled button would lose the keyboard's focus.
  byId("back").ariaDisabled = String(step === 0);
  byId("next").ariaDisabled = String(step === endStep);
}

/** Returns a step's button. Tab skips it, since the arrow keys reach every step. */
function stepButton({ runs, endStep, parting }, step) {
  const marks = runs
    .filter(({ walk }) => walk?.overruled.includes(step))
    .map(({ agent }) => html("span", { style: `color: ${agent.colour}`, title: "SDB changed the move" }, "◆"));
  const attributes = { tabindex: -1, class: step === parting?.step && "parting", click: () => adjust({ step }) };
  return html("button", attributes, step < endStep ? String(step + 1) : "end", marks);
}

function goToParting() {
  if (shown.parting) adjust({ step: shown.parting.step });
}

function onListKey(event) {
  const { matches, episode } = shown;
  if (!Object.hasOwn(LIST_KEYS, event.key) || !matches.length) return;
  event.preventDefault();
  const index = clamp(matches.indexOf(episode) + LIST_KEYS[event.key], 0, matches.length - 1);
  adjust({ episode: matches[index].id, step: 0 });
}

function onPageKey(event) {
  // Fields, wide tables and figures need these keys themselves, and with a modifier they are the browser's.
  const isTaken = event.target.matches('input[type="search"], select, [role="region"]');
  if (isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
  const actions = new Map([
    ["ArrowLeft", () => adjust({ step: shown.step - 1 })],
    ["ArrowRight", () => adjust({ step: shown.step + 1 })],
    ["p", goToParting],
    ["/", () => byId("search").focus()],
  ]);
  if (!actions.has(event.key)) return;
  event.preventDefault();
  actions.get(event.key)();
}

function onAddress() {
  clearTimeout(pendingAddress);
  adjusting = undefined;
  const wanted = stateInAddress();
  show(wanted);
  byId("missing").textContent = missingFrom(wanted, shown);
}

function setUpViewer() {
  const on = (id, type, listener) => byId(id).addEventListener(type, listener);
  on("set", "change", ({ target }) => visit({ ...DEFAULT_STATE, set: target.value }));
  on("house", "change", ({ target }) => visit({ house: target.value }));
  on("show", "change", ({ target }) => visit({ show: target.value }));
  on("search", "input", ({ target }) => adjust({ search: target.value }));
  on("search", "keydown", ({ key }) => key === "Enter" && byId("list").focus({ preventScroll: true }));
  on("run-choices", "change", () => {
    const unchecked = byId("run-choices").querySelectorAll("input:not(:checked)");
    adjust({ hide: [...unchecked].map((box) => box.value).join("-") });
  });
  on("list", "click", ({ target }) => {
    const row = target.closest("tbody tr");
    if (row) visit({ episode: shown.matches[row.sectionRowIndex].id, step: 0 });
  });
  on("list", "keydown", onListKey);
  on("list-box", "scroll", ({ target }) => {
    const isNearEnd = target.scrollTop + 2 * target.clientHeight > target.scrollHeight;
    if (isNearEnd) extendList(shown.matches, byId("list").tBodies[0].rows.length + ROWS_AT_ONCE);
  });
  on("back", "click", () => adjust({ step: shown.step - 1 }));
  on("next", "click", () => adjust({ step: shown.step + 1 }));
  on("parting", "click", goToParting);
  on("federations", "click", ({ target }) => target.matches("a") && setTimeout(() => goTo(byId("viewer"))));
  document.addEventListener("keydown", onPageKey);
  window.addEventListener("popstate", onAddress);
  // Coming back from another page, the browser fills the fields in after this script has run.
  window.addEventListener("pageshow", () => showFilters(shown, shown));
}

setUpSections();
setUpViewer();
onAddress();
if (location.hash) goTo(byId("viewer"));
