// The table of many runs, and their curves.

/** `linkTo` gives the address of the report with an index. */
function manyRuns({ columns, rows }, linkTo) {
  const column = ({ title, is_text }, index) => ({
    title,
    isName: is_text,
    isWord: index > 0,
    value: (row) => (is_text ? row.cells[index]?.text : (row.cells[index]?.number ?? (row.cells[index] && Infinity))),
    order: (row) => row.cells[index]?.number,
    showRow: (row) => row.cells[index]?.text ?? UNKNOWN,
    content: (row) => (index === 0 && row.report != null ? el("a", { href: linkTo(row.report) }, row.id) : null),
  });
  const problem = { title: "problem", isName: true, value: (row) => row.trouble?.replaceAll("`", "") };
  const troubled = rows.filter((row) => row.trouble);

  // The curves are those of the first rows, so sorting and filtering choose them.
  const note = el("span");
  const holder = el("div");
  const onShow = (shown) => {
    const withCurves = shown.filter(({ history }) => history.step_ms.mean.length);
    const drawn = withCurves.slice(0, SERIES_COLORS).map(({ id, history }) => ({ label: id, history }));
    note.textContent = withCurves.length > drawn.length ? `These are the table's first ${drawn.length} runs. Sort or filter it to see others.` : "";
    const own = drawn.map(({ history }) => history);
    holder.replaceChildren(curvesCard(own, lastSeconds(own), (axis) => overlaidCharts(drawn, axis), note));
  };
  const table = sortable("runs", rows.map((row) => ({ ...row, path: row.id })), [...columns.map(column), ...(troubled.length ? [problem] : [])], searchBox("Filter runs"), onShow);
  const count = `${rows.length.toLocaleString("en")} run${rows.length === 1 ? "" : "s"}`;
  return [
    verdict(troubled.length ? `${count}, of which ${troubled.length} ${troubled.length === 1 ? "has" : "have"} a problem.` : `${count}. No problem found.`, troubled.length ? "worse" : "better"),
    card("Runs", table),
    holder,
  ];
}

function verdict(text, tone) {
  return el("h1", { "data-tone": tone }, prose(text));
}
