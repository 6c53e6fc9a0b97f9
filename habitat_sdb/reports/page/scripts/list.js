// The filters and the list of episodes.

const ROWS_AT_ONCE = 100;
const VERDICT_MARKS = { success: "✓", failure: "✗", "": "" };

function showFilters({ state, set, runs }, before) {
  if (set !== before?.set) {
    const option = (value, label) => html("option", { value }, label);
    const scans = [...new Set(set.episodes.map((episode) => episode.house))].sort();
    byId("set").replaceChildren(...Object.entries(sets).map(([number, { name }]) => option(number, name)));
    byId("set-label").hidden = byId("set").length === 1;
    byId("house").replaceChildren(option("", "all"), ...scans.map((scan) => option(scan, scan)));
    byId("show").replaceChildren(...[...filtersOf(set)].map(([name, { label }]) => option(name, label)));
    byId("run-choices").replaceChildren(...set.agents.map(runChoice));
    byId("run-choices").hidden = set.agents.length === 1;
  }
  for (const name of ["set", "house", "show", "search"]) byId(name).value = state[name];
  for (const box of byId("run-choices").querySelectorAll("input")) {
    box.checked = runs.some((run) => run.number === Number(box.value));
  }
}

function runChoice(agent, index) {
  const box = html("input", { type: "checkbox", value: index + 1, autocomplete: "off" });
  return html("label", { style: `color: ${agent.colour}` }, box, `${index + 1} ${agent.name}`);
}

/** Shows the list. It is rebuilt only when a filter has changed, so that it keeps its place. */
function showList(view, before) {
  const { state, set, matches, episode } = view;
  const list = byId("list");
  const isRefiltered = ["set", "house", "show", "search", "hide"].some((key) => state[key] !== before?.state[key]);
  if (isRefiltered) {
    const heading = (agent, index) =>
      html("th", { class: "verdict", style: `color: ${agent.colour}`, title: agent.name }, String(index + 1));
    list.tHead.replaceChildren(tableRow("th", ["Episode", "Instruction"]));
    list.tHead.rows[0].append(...set.agents.map(heading));
    list.tBodies[0].replaceChildren();
    byId("count").textContent = `${matches.length} of ${set.episodes.length} episodes`;
    byId("save-list").replaceChildren(...tableButtons("episodes", () => listedRows(view)));
  }
  if (!isRefiltered && episode === before.episode) return;

  const index = matches.indexOf(episode);
  extendList(matches, index + ROWS_AT_ONCE);
  list.querySelector('[aria-selected="true"]')?.removeAttribute("aria-selected");
  const row = list.tBodies[0].rows[index];
  list.setAttribute("aria-activedescendant", row?.id ?? "");
  if (row) {
    row.ariaSelected = "true";
    if (isRefiltered) byId("list-box").scrollTop = row.offsetTop - byId("list-box").clientHeight / 2;
    revealRow(row);
  }
}

/** Adds rows until the list has `count`. Thousands at once would slow the page's opening. */
function extendList(matches, count) {
  const body = byId("list").tBodies[0];
  const first = body.rows.length;
  const rows = document.createDocumentFragment();
  for (const [offset, episode] of matches.slice(first, count).entries()) {
    const verdicts = episode.walks.map(verdictOf).map((verdict) =>
      html("td", { class: `verdict ${verdict}`, "aria-label": verdict }, VERDICT_MARKS[verdict]));
    const text = html("td", { class: "words", title: episode.text }, episode.text);
    rows.append(html("tr", { id: `row-${first + offset}` }, html("td", {}, episode.id), text, verdicts));
  }
  body.append(rows);
}

/** Scrolls the list, and not the page, just far enough to show a row under the heading. */
function revealRow(row) {
  const box = byId("list-box");
  const lowest = row.offsetTop + row.offsetHeight - box.clientHeight;
  box.scrollTop = clamp(box.scrollTop, lowest, row.offsetTop - byId("list").tHead.offsetHeight);
}

/** Returns every episode that passes the filters as a row of text, under a heading. */
function listedRows({ set, matches }) {
  const head = ["Episode", "House", "Instruction", ...set.agents.map((agent) => agent.name)];
  return [head, ...matches.map(({ id, house, text, walks }) => [id, house, text, ...walks.map(verdictOf)])];
}
