
// A cell sorts by its exact value, or else by the figure that it shows, or else as text.
const units = { "": 1, ns: 1, us: 1e3, ms: 1e6, s: 1e9, B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 };

function sortKey(cell) {
  if (cell.dataset.value) return Number(cell.dataset.value);
  const text = cell.textContent;
  const figure = text.replaceAll(",", "").match(/^([-+]?[\d.]+(?:e[-+]?\d+)?) ?([A-Za-z]*)$/);
  if (figure && Object.hasOwn(units, figure[2])) return figure[1] * units[figure[2]];
  return text === "" ? -Infinity : text;
}

function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a === b ? 0 : a - b;
  return String(a).localeCompare(String(b), "en", { numeric: true });
}

document.addEventListener("click", (event) => {
  const heading = event.target.closest("th");
  if (!heading) return;
  const was = heading.getAttribute("aria-sort");
  const ascending = was ? was === "descending" : heading.classList.contains("name");
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => [sortKey(row.cells[heading.cellIndex]), row]);
  rows.sort(([a], [b]) => (ascending ? compare(a, b) : compare(b, a)));
  body.append(...rows.map(([, row]) => row));
});
