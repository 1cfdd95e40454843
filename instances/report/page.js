const axis = { gridcolor: "#eef0f3", linecolor: "#d1d5db", zeroline: false, automargin: true };
const template = {
  layout: {
    font: { family: "system-ui, sans-serif", size: 12, color: "#374151" },
    colorway: [
      "#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626",
      "#0891b2", "#ca8a04", "#db2777", "#65a30d", "#78716c",
    ],
    margin: { l: 60, r: 10, t: 36, b: 45 },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: "white", font: { color: "#111827" } },
    showlegend: true,
    xaxis: axis,
    yaxis: axis,
  },
};
const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };

for (const [id, views] of Object.entries(JSON.parse(document.getElementById("views").textContent))) {
  const menu = document.querySelector(`#${id} select`);
  if (!menu) continue;
  menu.onchange = () => {
    const { data, layout } = views[menu.selectedIndex];
    Plotly.newPlot(document.querySelector(`#${id} .chart`), data, { ...layout, template }, config);
  };
  menu.onchange();
}

// A click on a heading sorts by its column, and a second click reverses. Empty cells stay last.
const byText = new Intl.Collator("en", { numeric: true }).compare;
const byNumber = (a, b) => parseFloat(a.replaceAll(",", "")) - parseFloat(b.replaceAll(",", ""));
for (const heading of document.querySelectorAll("th")) {
  heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = heading.classList.contains("number") ? byNumber : byText;
    const text = (row) => row.cells[heading.cellIndex].textContent;
    const body = heading.closest("table").tBodies[0];
    const order = (a, b) => (text(a) && text(b) ? sign * compare(text(a), text(b)) : !text(a) - !text(b));
    body.append(...[...body.rows].sort(order));
  };
}

// The filter keeps the rows that contain every word that was typed.
for (const filter of document.querySelectorAll("input[type=search]")) {
  filter.oninput = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const row of filter.parentElement.querySelector("tbody").rows) {
      const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
  };
}
