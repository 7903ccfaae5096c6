// The question above the clips. If it does not fit there, a dialog shows it whole.

const heading = document.querySelector("#instructions");
const dialog = document.querySelector("#whole");
const more = document.querySelector("#more");

const isCut = () => heading.scrollHeight > heading.clientHeight + 1;

export function showInstructions() {
  if (!isCut()) return;
  dialog.showModal();
  dialog.scrollTop = 0;
}

export function setInstructions(text) {
  heading.textContent = dialog.querySelector("p").textContent = text;
  heading.classList.toggle("long", text.length > 120 || text.includes("\n"));
  heading.onclick = more.onclick = showInstructions;
  new ResizeObserver(() => requestAnimationFrame(() => (more.hidden = !isCut()))).observe(heading);
}
