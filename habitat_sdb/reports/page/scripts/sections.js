// The controls of the tables and figures that the template wrote: saving, sorting and jumping to a section.

/** Sorts a table by a column, or turns its order round. Blank cells stay last either way. */
function sortBy(table, heading) {
  const descending = heading.ariaSort === "ascending";
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";

  const numberIn = (text) => parseFloat(text.replaceAll(",", ""));
  function compare(...rows) {
    const [first, second] = rows.map((row) => row.cells[heading.cellIndex].textContent);
    if (!first || !second) return second.length - first.length;
    const order = heading.matches(".words") ? first.localeCompare(second) : numberIn(first) - numberIn(second);
    return descending ? -order : order;
  }
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
}

/** Says over a table or a figure that it scrolls, while it is too wide. A phone shows no scroll bar. */
function hintAtScrolling(box) {
  const hint = html("p", { class: "sideways", hidden: "" }, "Scroll sideways for more →");
  box.before(hint);
  const observer = new ResizeObserver(() => (hint.hidden = box.scrollWidth <= box.clientWidth));
  observer.observe(box);
}

function setUpSections() {
  document.querySelectorAll('.scrolls[role="region"]').forEach(hintAtScrolling);
  for (const table of document.querySelectorAll("table.sortable")) {
    for (const heading of table.tHead.rows[0].cells) {
      heading.replaceChildren(html("button", { click: () => sortBy(table, heading) }, heading.textContent));
    }
  }
  for (const holder of document.querySelectorAll("[data-table]")) {
    const table = holder.closest("section").querySelector("table");
    holder.append(...tableButtons(holder.dataset.table, () => textRows(table)));
  }
  for (const holder of document.querySelectorAll("[data-figure]")) {
    const picture = holder.closest("figure").querySelector("img");
    const svgBytes = () => Uint8Array.from(atob(picture.src.split(",")[1]), (letter) => letter.charCodeAt(0));
    holder.append(...figureButtons(holder.dataset.figure, svgBytes));
  }
  for (const button of document.querySelectorAll("[data-section]")) {
    button.addEventListener("click", () => goTo(byId(button.dataset.section)));
  }
}

/** Scrolls to a section, and makes Tab go on from there. A link would do both, but would replace the address. */
function goTo(section) {
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}
