"use strict";

for (const button of document.querySelectorAll("[data-series]")) {
  button.addEventListener("click", () => {
    const show = button.getAttribute("aria-pressed") === "false";
    button.setAttribute("aria-pressed", show);
    for (const mark of document.querySelectorAll(`[id^="series-${button.dataset.series}-"]`)) {
      mark.style.display = show ? "" : "none";
    }
  });
}

for (const group of document.querySelectorAll(".group")) {
  group.addEventListener("toggle", () => {
    for (const response of group.querySelectorAll(".response")) {
      response.scrollTop = response.scrollHeight; // the final answer is at the end
    }
  });
}

function filterGroups() {
  const chosen = (name) => document.getElementById(`filter-${name}`).value;
  const text = chosen("text").toLowerCase();
  const groups = [...document.querySelectorAll(".group")];
  for (const group of groups) {
    const fits = ["run", "step", "outcome"].every((name) => ["", group.dataset[name]].includes(chosen(name)));
    const holds = (part) => part.textContent.toLowerCase().includes(text);
    group.hidden = !(fits && (!text || [...group.querySelectorAll(".text")].some(holds)));
  }
  const shown = groups.filter((group) => !group.hidden).length;
  document.getElementById("matches").textContent = `Showing ${shown} of ${groups.length}`;
}

const filters = document.querySelector(".filters");
if (filters) {
  filters.addEventListener("input", filterGroups);
  window.addEventListener("pageshow", filterGroups);
}
