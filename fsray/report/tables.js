// Sorts the report's long tables by a column, and filters their rows. The page is whole without it.
const FEWEST_ROWS = 8;

function numberIn(text) {
  return parseFloat(text.replace(/^[<±]\s*|^over /, "").replace("−", "-").replaceAll(",", ""));
}

function sortBy(table, heading) {
  const isLabel = heading.classList.contains("label");
  const was = heading.getAttribute("aria-sort");
  const isRising = was ? was === "descending" : isLabel;
  for (const each of table.tHead.rows[0].cells) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isRising ? "ascending" : "descending");

  const rows = [...table.tBodies[0].rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, text, number: isLabel ? Number(text || NaN) : numberIn(text) };
  });
  rows.sort((one, other) => {
    // An entry with no result comes last, whichever way the others go.
    const lacking = isNaN(one.number) - isNaN(other.number);
    const order = one.number - other.number || one.text.localeCompare(other.text, "en", { numeric: true });
    return lacking || (isRising ? order : -order);
  });
  table.tBodies[0].append(...rows.map((each) => each.row));
}

function filter(table, words) {
  for (const row of table.tBodies[0].rows) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
    // A whole entry is meant where there is one, or `bn` would keep `adabn`.
    row.hidden = !words.every(([word, isEntry]) =>
      isEntry ? [...row.cells].some((cell) => entryOf(cell) === word) : text.includes(word));
  }
}

function entryOf(cell) {
  return cell.textContent.toLowerCase().replace(/ †$/, "");
}

for (const table of document.querySelectorAll("table")) {
  if (table.tBodies[0].rows.length < FEWEST_ROWS) continue;
  for (const heading of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    button.onclick = () => sortBy(table, heading);
    heading.append(button);
  }
  const entries = new Set([...table.querySelectorAll("td.label")].map(entryOf));
  const box = Object.assign(document.createElement("input"), {
    type: "search",
    placeholder: "Filter the rows",
    ariaLabel: "Filter the rows",
  });
  box.oninput = () => {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    filter(table, words.map((word) => [word, entries.has(word)]));
  };
  table.parentElement.before(box);
}
