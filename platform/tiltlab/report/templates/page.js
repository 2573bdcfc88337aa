function save(name, blob) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}

function drawing(figure) {
  const whole = figure.querySelector(".frame svg").cloneNode(true);
  whole.append(...[...figure.querySelectorAll(".panels > svg > g")].map((panel) => panel.cloneNode(true)));
  return new Blob([new XMLSerializer().serializeToString(whole)], { type: "image/svg+xml" });
}

function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).blob();
}

for (const button of document.querySelectorAll("button[data-file]")) {
  const { file, rows } = button.dataset;
  button.hidden = false;
  button.onclick = async () => save(file, rows ? await unpacked(rows) : drawing(button.closest("figure")));
}
