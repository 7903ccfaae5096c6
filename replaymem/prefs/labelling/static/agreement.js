// The table of workers. The researcher's link adds their scores on the attention checks.

import { call, persist } from "./server.js";

const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);

export async function showAgreement() {
  const review = new URLSearchParams(location.hash.slice(1)).get("review");
  const report = await persist("No report came", () => call("workers", null, review ? { Review: review } : {}));
  if (!report) return;
  const dialog = document.querySelector("#agreement");
  const body = dialog.querySelector("tbody");
  const hasChecks = report.workers.some((row) => "checks" in row);
  dialog.querySelector("#checks").hidden = !hasChecks;
  dialog.querySelector("#figures").hidden = report.workers.length === 0;
  dialog.querySelector("#no-votes").hidden = report.workers.length > 0;
  body.replaceChildren();
  for (const { worker, simulated, votes, skips, agreement, reliability, checks, checks_passed } of report.workers) {
    const row = body.insertRow();
    const name = simulated && !worker.includes("simulated") ? `${worker} (simulated)` : worker;
    const cells = [name, votes, skips, percent(agreement), percent(reliability)];
    if (hasChecks) cells.push(`${checks_passed} of ${checks}`);
    for (const text of cells) row.insertCell().textContent = text;
  }
  dialog.showModal();
  dialog.scrollTop = 0;
}
