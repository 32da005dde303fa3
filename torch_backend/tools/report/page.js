const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const steps = queryAll(".step");
let tab = "loops";

function showTab() {
  for (const button of queryAll("[data-tab]")) button.setAttribute("aria-pressed", button.dataset.tab === tab);
  for (const pane of queryAll("[data-pane]")) pane.hidden = pane.dataset.pane !== tab;
}

function selectStep(id) {
  const selected = steps.find((step) => step.dataset.show === id);
  const listing = selected.dataset.listing;
  for (const panel of queryAll("aside > *")) panel.hidden = panel.id !== `step${id}` && panel.id !== `listing${listing}`;
  for (const step of steps) {
    step.classList.toggle("selected", step === selected);
    step.classList.toggle("same", listing !== "" && step.dataset.listing === listing);
  }
  for (const path of queryAll("path")) path.classList.toggle("linked", path.dataset.from === id || path.dataset.to === id);
  return selected;
}

// Scrolls only the graph's container, so that a table that was clicked does not move.
function scrollToStep(step) {
  const container = step.closest(".scroll");
  container.scrollTop = step.offsetTop - container.clientHeight / 2;
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.tab) {
    tab = button.dataset.tab;
    showTab();
  } else if (button) {
    const step = selectStep(button.dataset.show);
    if (step !== button) scrollToStep(step);
  }
});

document.addEventListener("keydown", (event) => {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const visibleSteps = steps.filter((step) => step === event.target || !step.classList.contains("filtered"));
  if (!direction || !visibleSteps.includes(event.target)) return;
  event.preventDefault();
  const next = visibleSteps[visibleSteps.indexOf(event.target) + direction];
  if (next) selectStep(next.dataset.show).focus();
});

document.querySelector("#filter").addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  const matching = steps.filter((step) => {
    const text = document.getElementById(`step${step.dataset.show}`).textContent.toLowerCase();
    return !step.classList.toggle("filtered", !words.every((word) => text.includes(word)));
  });
  if (target.value && matching.length) scrollToStep(selectStep(matching[0].dataset.show));
});

showTab();
const first = document.querySelector("#slowest [data-show], .step.kernel") ?? steps[0];
if (first) selectStep(first.dataset.show);
